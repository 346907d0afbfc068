"""Adding and deleting models through the API, with no worker."""

import hashlib
import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import yaml

from normlab.errors import Invalid
from normlab.pretrained.hub import read_config
from tests.api.conftest import assert_problem
from tests.support.models import fine_tuning_spec, stand_in, traced, upload, weights_file


def saved(change):
    return safetensors.torch.save(change(stand_in("test_resnet").state_dict()))


def stored_files(api):
    return api.service.storage.names("models")


def test_a_model_never_changes_and_stays_while_a_run_names_it(api):
    added = upload(api, "mine")
    model = added.json()
    (run,) = api.post("/experiments", json=fine_tuning_spec("mine")).json()["runs"]

    assert (added.status_code, added.headers["location"]) == (201, "/api/v1/models/mine")
    assert model["content_hash"] == hashlib.sha256(weights_file("test_resnet")).hexdigest()
    backbone = timm.create_model("test_resnet", num_classes=0)
    assert model["parameter_count"] == sum(parameter.numel() for parameter in backbone.parameters())
    assert api.get("/models").json()["items"] == [api.get("/models/mine").json()] == [model]
    assert (run["model"], run["model_hash"]) == ("mine", model["content_hash"])
    assert api.get(f"/runs/{run['id']}/network").json()["layers"][0]["output_shape"][1:] == [16, 16]
    assert_problem(upload(api, "mine"), 409, "never changes")
    assert_problem(api.delete("/models/mine"), 409, "that train on it first: 1")

    api.delete("/experiments/1")
    assert api.delete("/models/mine").status_code == 204
    assert_problem(api.get("/models/mine"), 404, "normlab models add")
    api.delete("/trash")
    assert stored_files(api) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda state: {key: value for key, value in state.items() if key != "bn1.bias"},
            "lacks keys of test_resnet: bn1.bias",
        ),
        (lambda state: state | {"extra.weight": torch.zeros(1)}, "has not: extra.weight"),
        (lambda state: state | {"bn1.bias": torch.zeros(7)}, "bn1.bias is 7 and not"),
        (
            lambda state: {f"module.{key}": value for key, value in state.items()},
            "remove the prefix 'module.'",
        ),
        (lambda state: state | {"bn1.bias": state["bn1.bias"].char()}, "cannot be trained: bn1.bias"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_its_keys(api, change, cause):
    assert_problem(upload(api, "mine", content=saved(change)), 422, cause)
    assert stored_files(api) == []


def test_other_bad_uploads_name_their_cause(api, tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "pickled.pt")
    broken = traced("test_resnet").model_copy(update={"shapes": {32: [(1,)]}}).model_dump_json()
    from_a_folder = {"name": "mine", "architecture": "local-dir:model"}

    assert_problem(upload(api, "mine", content=(tmp_path / "pickled.pt").read_bytes()), 422, "safetensors")
    assert_problem(upload(api, "mine", content=weights_file("test_resnet")[:-1]), 422, "is damaged")
    assert_problem(upload(api, "../mine"), 422, "letters, digits")
    assert_problem(upload(api, "mine", trace=broken), 422, "cannot be read")
    assert_problem(api.post("/models", data=from_a_folder, files={"file": b"x"}), 422, "such as resnet18")


def test_half_precision_without_head_or_counters_fits(api):
    def trimmed(state):
        return {
            key: value.bfloat16() for key, value in state.items() if "fc." not in key and "num_b" not in key
        }

    assert upload(api, "half", content=saved(trimmed)).json()["has_trained_statistics"]


def test_freezing_an_untrained_models_statistics_gives_a_warning(api):
    upload(api, "untrained", content=safetensors.torch.save(timm.create_model("test_resnet").state_dict()))

    answer = api.post("/experiments/validate", json=fine_tuning_spec("untrained", norm={"frozen": True}))

    assert [warning["place"] for warning in answer.json()["warnings"]] == ["network.norm.frozen"]


def test_an_api_without_timm_takes_the_clients_trace_and_otherwise_names_the_extra(api, monkeypatch):
    content, _ = weights_file("test_resnet"), traced("test_resnet")
    monkeypatch.setitem(sys.modules, "timm", None)

    untraced = api.post("/models", data={"name": "a", "architecture": "test_resnet"}, files={"file": content})

    assert_problem(untraced, 409, "normlab[pretrained]")
    assert upload(api, "b").status_code == 201


def test_the_hubs_config_gives_the_input_and_no_arguments():
    inputs = {"input_size": [3, 176, 176], "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "resnet18", "pretrained_cfg": inputs}

    options = read_config(json.dumps(config).encode(), "timm/x")

    assert (options.image_size, options.std) == (176, [0.25] * 3)
    for other, cause in [
        ({"architectures": ["ResNet"]}, "not a timm model"),
        (config | {"model_args": {"a": 1}}, "model_args"),
    ]:
        with pytest.raises(Invalid, match=cause):
            read_config(json.dumps(other).encode(), "someone/x")


@pytest.mark.parametrize("source", ["examples/freeze-batch-norm.yaml", "docs/fine-tuning.md"])
def test_the_example_and_the_manuals_spec_are_sound(api, source):
    text = (Path(__file__).parents[2] / source).read_text()
    text = text.replace("groups: 32", "groups: 2")  # The stand-in has few channels.
    spec = yaml.safe_load(text.split("```yaml")[2].partition("```")[0] if "```" in text else text)
    upload(api, spec["network"]["pretrained"])

    answer = api.post("/experiments/validate", json=spec | {"dataset": "digits"})

    assert answer.json().get("warnings") == [], answer.text
