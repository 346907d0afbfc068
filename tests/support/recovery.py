"""A run to disturb, and the proof that it came to no harm."""

import safetensors.numpy

from tests.support.specs import MLP, tiny_spec

SAVE_OFTEN = {"every_seconds": 0.4}
STEPS = 6000


def sturdy_spec(steps=STEPS, **fields):
    """Long enough to be caught midway, with dropout so that the random state matters."""
    layers = [*MLP[:-1], {"type": "dropout", "p": 0.2}, MLP[-1]]
    return tiny_spec(steps, layers=layers, training={"batch_size": 16}, checkpoints=SAVE_OFTEN, **fields)


def fingerprint(service, run_id):
    """All that a run leaves behind, but for its speed and its log."""
    run = service.wait_for(run_id)
    weights = {
        (ref, name): array.tobytes()
        for ref in ("best", "last")
        for name, array in safetensors.numpy.load(service.download(run_id, "model.safetensors", ref)).items()
    }
    return {
        "weights": weights,
        "results": run["results"] | {"samples_per_second": None},
        "metrics": service.get(f"/runs/{run_id}/metrics", max_points=100_000),
        "statistics": service.get(f"/runs/{run_id}/statistics/norm"),
        "diagnosis": service.get(f"/runs/{run_id}/diagnosis"),
    }


def assert_unharmed(service, run_id, undisturbed):
    found = fingerprint(service, run_id)
    assert [part for part in undisturbed if found[part] != undisturbed[part]] == []


def wait_until_saved(service, run_id, times=2):
    """The run, once its present attempt has published newer weights this often, each with a state."""
    seen = set()

    def has_saved(run):
        listed = service.get(f"/runs/{run_id}/checkpoints")["items"]
        seen.update(each["step"] for each in listed if each["ref"] == "last")
        # The state follows its weights, so the newest weights may have none yet.
        return run["status"] == "running" and len(seen) > times

    return service.wait_until(run_id, has_saved)
