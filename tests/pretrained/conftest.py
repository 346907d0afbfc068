import tempfile
from pathlib import Path

import numpy as np
import pytest

from normlab.datasets.format import read_manifest
from normlab.limits import Limits
from normlab.spec import apply_patch, plan_experiment
from normlab.spec.sources import CheckpointFacts, ModelFacts, Weights
from normlab_workers import protocol
from normlab_workers.models.weights import restore_network
from tests.datasets.prepared import from_arrays
from tests.support.models import traced, weights_file


def images(folder, labels, shape=(1, 12, 12), options=None):
    """Noise that is brighter for a higher label."""
    noise = np.random.default_rng(0).integers(128, size=(len(labels), *shape))
    pixels = noise + (127 * labels / labels.max()).reshape(-1, 1, 1, 1)
    from_arrays(folder, options, x=pixels.astype(np.uint8), y=labels)
    return folder


@pytest.fixture(scope="package")
def grey(tmp_path_factory):
    return images(tmp_path_factory.mktemp("grey"), np.arange(60) % 3)


@pytest.fixture(scope="package")
def command(grey, tmp_path_factory):
    """Makes the command for a network, where a model's name is its architecture's.

    `checkpoint` is the file that `start_from` stands for.
    """
    scratch = tmp_path_factory.mktemp("work")

    def make(network, patch=None, *, dataset=grey, checkpoint=None, resume=None):
        def checkpoint_facts(_):
            earlier = restore_network(checkpoint)
            return CheckpointFacts(earlier.spec.network, earlier.manifest.facts())

        training = {"steps": 3, "batch_size": 8, "optimizer": "adamw"}
        document = apply_patch({"dataset": "data", "network": network, "training": training}, patch or {})
        weights = Weights(lambda name: ModelFacts(traced(name), True), checkpoint_facts)
        facts = read_manifest(dataset).facts()
        (run,) = plan_experiment(document, lambda _: facts, Limits(), weights).runs
        folder, first_weights = Path(tempfile.mkdtemp(dir=scratch)), checkpoint
        if (name := run.spec.network.pretrained) and not checkpoint:
            (first_weights := scratch / name).write_bytes(weights_file(name))
        return protocol.Train(
            spec=run.spec,
            architecture=run.network.architecture,
            first_weights=first_weights,
            dataset_folder=dataset,
            work_folder=folder,
            resume_folder=resume,
            gpus=[],
            threads=1,
        )

    return make
