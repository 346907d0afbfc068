"""The manual's generated pages."""

import runpy
from pathlib import Path

import pytest

from normlab.spec import Spec

DOCS = Path(__file__).parents[2] / "docs"
GENERATOR = runpy.run_path(str(DOCS / "generate.py"))


@pytest.mark.parametrize("page", GENERATOR["REFERENCES"])
def test_a_page_is_up_to_date_and_explains_every_entry(page):
    text = GENERATOR["render"](page)

    assert [row for row in text.splitlines() if row.endswith("|  |") or "| Default: " in row] == []
    assert (DOCS / page).read_text(encoding="utf-8") == text, "Run `python docs/generate.py`."


def test_the_json_schema_describes_every_field():
    schema = Spec.model_json_schema()
    models = [schema, *(model for model in schema["$defs"].values() if "properties" in model)]

    undescribed = [
        (model["title"], name)
        for model in models
        for name, field in [("", model), *model["properties"].items()]
        if name != "type" and not field.get("description")
    ]

    assert len(models) > 30
    assert undescribed == []
