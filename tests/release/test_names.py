import copy
import json

import pytest

from tests.release.imports import offers_of
from tests.release.names import api_names, public_names

# Fields of an answer that a release never left null, each with the newer kind of run that has no such value.
# test_stored_data checks that they keep their values for every run that the release could submit.
NULL_FOR_NEWER_RUNS = {
    "0.1.0": {
        "Results.val_accuracy": "regression",
        "Results.test_accuracy": "regression",
    },
}


def allow_null(schemas, field):
    schema, name = field.split(".")
    properties = schemas[schema]["properties"]
    properties[name] = {"anyOf": [properties[name], {"type": "null"}]}


def also_text(schemas):
    schemas["Run"]["properties"]["seconds_left"]["anyOf"].append({"type": "string"})


@pytest.fixture
def document(api):
    return api.get("http://localhost/openapi.json").json()


def test_its_python_names_commands_and_settings_remain(release):
    assert sorted(set((release / "names.txt").read_text().splitlines()) - public_names()) == []


def test_the_imports_that_its_docs_show_and_its_answer_classes_remain(release):
    recorded = json.loads((release / "imports.json").read_text())

    assert {"normlab.spec.Spec", "normlab_kernels.cuda.self_check", "normlab.answers.Run"} <= recorded.keys()
    assert [path + lost for path, offers in recorded.items() for lost in set(offers) - offers_of(path)] == []


def test_its_routes_parameters_and_fields_remain(release, document):
    released = json.loads((release / "openapi.json").read_text())
    for field in NULL_FOR_NEWER_RUNS.get(release.name, {}):
        allow_null(released["components"]["schemas"], field)

    assert sorted(api_names(released) - api_names(document)) == []


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        (lambda schemas: schemas["Run"]["properties"].pop("seed"), True),
        (lambda schemas: schemas["Run"]["properties"]["seed"].update(type="string"), True),
        (lambda schemas: allow_null(schemas, "Run.experiment_id"), True),
        (lambda schemas: allow_null(schemas, "Summary.items"), True),
        (also_text, True),
        (lambda schemas: allow_null(schemas, "Training.batch_size"), False),
        (lambda schemas: schemas["Run"]["properties"].update(new={"type": "null"}), False),
        (lambda schemas: schemas["Training"].update(required=["steps"]), True),
        (lambda schemas: schemas["Training"]["properties"]["schedule"]["enum"].pop(), True),
        (lambda schemas: schemas["Training"]["properties"]["batch_size"].update(default=1), True),
        (lambda schemas: schemas["Training"]["properties"].update(new={"type": "integer"}), False),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(document, change, breaks):
    changed = copy.deepcopy(document)
    change(changed["components"]["schemas"])

    assert bool(api_names(document) - api_names(changed)) == breaks
