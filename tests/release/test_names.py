import copy
import json

import pytest

from tests.release.names import api_names, public_names


@pytest.fixture
def document(api):
    return api.get("http://localhost/openapi.json").json()


def test_its_python_names_commands_and_settings_remain(release):
    assert sorted(set((release / "names.txt").read_text().splitlines()) - public_names()) == []


def test_its_routes_parameters_and_fields_remain(release, document):
    released = json.loads((release / "openapi.json").read_text())

    assert sorted(api_names(released) - api_names(document)) == []


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        (lambda schemas: schemas["Run"]["properties"].pop("seed"), True),
        (lambda schemas: schemas["Run"]["properties"]["seed"].update(type="string"), True),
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
