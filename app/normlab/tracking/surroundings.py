"""What a worker or torchrun tells a script through the environment, and what stands in for that elsewhere."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from normlab.errors import Invalid
from normlab.files import replacing


def queued_run_id() -> int | None:
    return int(os.environ["NORMLAB_RUN_ID"]) if "NORMLAB_RUN_KEY" in os.environ else None


def queued_parameters() -> dict[str, Any]:
    parameters: dict[str, Any] = json.loads(os.environ.get("NORMLAB_PARAMETERS", "{}"))
    return parameters


def rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    # torchrun sets both before the script makes its process group.
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


def output_dir() -> Path:
    (folder := Path(os.environ.get("NORMLAB_OUTPUT_DIR", "outputs"))).mkdir(parents=True, exist_ok=True)
    return folder


def save_image(name: str, image: Any, step: int) -> None:
    folder = output_dir() / "images" / (re.sub(r"[^\w-]+", "_", name)[:100] or "_")
    with replacing(folder / f"{step:09}.png") as partial:
        (image if isinstance(image, Image.Image) else _as_picture(image)).save(partial, "PNG")


def _as_picture(image: Any) -> Image.Image:
    tensor = (image if isinstance(image, torch.Tensor) else torch.tensor(np.asarray(image))).detach().cpu()
    if tensor.ndim == 3 and tensor.shape[0] in (1, 3, 4):
        tensor = tensor.movedim(0, 2)
    if not (tensor.ndim == 2 or (tensor.ndim == 3 and tensor.shape[2] in (1, 3, 4))) or not tensor.numel():
        shape = tuple(tensor.shape)
        raise Invalid.at("image", f"must be one image with 1, 3 or 4 channels, not of shape {shape}")
    if tensor.dtype != torch.uint8:
        values = tensor.float().nan_to_num(0, 0, 0)
        low, high = min(float(values.min()), 0), max(float(values.max()), 1)
        tensor = ((values - low) / (high - low) * 255).round().to(torch.uint8)
    return Image.fromarray((tensor.squeeze(2) if tensor.ndim == 3 else tensor).numpy())
