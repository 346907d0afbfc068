"""A clone expands to the same runs as its original."""

from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from normlab.service.store.tables import Experiment
from tests.dashboard.test_pages import editor_text
from tests.support.specs import tiny_spec

SWEEPS = {
    "training.optimizer.type": ["sgd", "adamw"],
    "training.optimizer.lr": [0.001, 0.05],
    "network.preset.hidden_channels.0": [8, 16],
    "network.preset.type": ["mlp", "convnet"],
    "network.norm.type": ["batch_norm", "online_batch_norm"],
    "network.norm": ["layer_norm", {"type": "group_norm", "groups": 2}],
    "training.steps": [5, 6],
}
SPECS = st.fixed_dictionaries(
    {
        "dataset": st.just("digits"),
        "network": st.fixed_dictionaries(
            {
                "preset": st.sampled_from(
                    [{"type": "mlp", "hidden_channels": each} for each in ([8], [128, 128])]
                )
            },
            optional={
                "norm": st.sampled_from(["batch_norm", {"type": "batch_norm", "eps": 1e-5, "momentum": 0.1}])
            },
        ),
        "training": st.fixed_dictionaries(
            {
                "optimizer": st.fixed_dictionaries(
                    {"type": st.sampled_from(["sgd", "adamw"])},
                    optional={
                        "lr": st.sampled_from([0.05, 0.001]),
                        "weight_decay": st.sampled_from([0, 0.01]),
                    },
                )
            },
            optional={"epochs": st.just(10)},
        ),
        "sweep": st.sets(st.sampled_from(sorted(SWEEPS)), min_size=1, max_size=2).map(
            lambda paths: {path: SWEEPS[path] for path in sorted(paths)}
        ),
    }
)


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(spec=SPECS, is_of_first_release=st.booleans())
def test_a_clone_has_the_same_runs(api, visit, spec, is_of_first_release):
    answer = api.post("/experiments", json=spec)
    assume(answer.is_success)
    original = answer.json()
    if is_of_first_release:
        with api.service.database.writing() as session:
            session.get_one(Experiment, original["id"]).document = None
    clone = api.post(
        "/experiments", content=editor_text(visit(f"/experiments/new?experiment={original['id']}"))
    )
    assert clone.is_success, clone.text
    assert [run["spec"] for run in clone.json()["runs"]] == [run["spec"] for run in original["runs"]]


def test_two_spellings_of_one_value_are_one_variant(api):
    sweep = {"network.norm": ["batch_norm", "layer_norm", {"type": "batch_norm", "momentum": 0.1}]}
    experiment = api.post("/experiments", json=tiny_spec(sweep=sweep)).json()
    assert [run["parameters"]["network.norm"] for run in experiment["runs"]] == ["batch_norm", "layer_norm"]
    assert any("is the same as batch_norm" in each["message"] for each in experiment["warnings"])
