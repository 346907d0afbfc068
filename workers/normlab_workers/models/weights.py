"""model.safetensors and model.json: enough to rebuild the network, and to prepare its input."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import nn

from normlab.datasets.format import Manifest
from normlab.records import Scores
from normlab.spec import NetworkPlan, Spec, plan_network
from normlab.spec.architecture import Architecture
from normlab_workers.models.files import Tensors, read_tensors, write_tensors
from normlab_workers.models.network import build_network

WEIGHTS_VERSION = 2
DESCRIPTION_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    step: int
    weights: Tensors
    scores: Scores


@dataclass(frozen=True)
class RestoredNetwork:
    module: nn.Module
    spec: Spec
    manifest: Manifest
    plan: NetworkPlan
    thresholds: list[float] | None


def copy_weights(model: nn.Module) -> Tensors:
    return {key: tensor.to("cpu", copy=True) for key, tensor in model.state_dict().items()}


def write_weights(
    path: Path,
    checkpoint: Checkpoint,
    spec: Spec,
    manifest: Manifest,
    architecture: Architecture | None = None,
) -> None:
    metadata = {
        "spec": spec.model_dump_json(),
        "dataset": manifest.for_sharing().model_dump_json(),
        "step": str(checkpoint.step),
        "thresholds": json.dumps(checkpoint.scores.thresholds),
    }
    if architecture is not None:
        metadata["architecture"] = architecture.model_dump_json()
    write_tensors(path, checkpoint.weights, metadata, WEIGHTS_VERSION)


def write_description(path: Path, manifest: Manifest, thresholds: list[float] | None) -> None:
    description = {
        "format_version": DESCRIPTION_VERSION,
        "torch_version": torch.__version__,  # A model.pt2 is not promised to load in every other.
        "kind": manifest.kind,
        "input_shape": [None] if manifest.kind == "text" else manifest.shape,
        "horizon": manifest.horizon or None,
        "task": manifest.task,
        "label": manifest.label,
        "classes": manifest.classes,
        "thresholds": thresholds,
        "columns": [
            column.model_dump(include={"name", "categories", "has_other"}) for column in manifest.columns
        ],
        "image": manifest.image and manifest.image.model_dump(),
    }
    # ASCII, so that it reads correctly under any default encoding.
    path.write_text(json.dumps(description, indent=2) + "\n")


def restore_network(path: Path) -> RestoredNetwork:
    weights, metadata = read_tensors(path, WEIGHTS_VERSION)
    if not {"spec", "dataset"} <= metadata.keys():
        raise ValueError(f"{path} is not a normlab checkpoint: its metadata has no spec and dataset.")
    if metadata["format_version"] == "1":
        metadata = _upgrade_version_1(metadata)
    try:
        spec = Spec.model_validate_json(metadata["spec"])
        manifest = Manifest.model_validate_json(metadata["dataset"])
        architecture = (
            Architecture.model_validate_json(metadata["architecture"]) if spec.network.pretrained else None
        )
    except ValidationError as error:
        raise ValueError(
            f"{path} describes a network that this normlab does not know. Upgrade normlab."
        ) from error
    plan = plan_network(spec.network, manifest.facts(), architecture=architecture)
    with torch.random.fork_rng(devices=[]):
        model = build_network(plan, manifest)
    model.load_state_dict(weights)
    return RestoredNetwork(model, spec, manifest, plan, json.loads(metadata["thresholds"]))


def _upgrade_version_1(metadata: dict[str, str]) -> dict[str, str]:
    """It had no thresholds, and a preset without `bias` had one before the L2 layers too."""
    spec = json.loads(metadata["spec"])
    preset, norm = spec["network"]["preset"], spec["network"]["norm"]["type"]
    if preset and preset.get("bias") is None and norm in ("l2_norm", "normalize_scale"):
        preset["bias"] = True
    return metadata | {"spec": json.dumps(spec), "thresholds": "null"}
