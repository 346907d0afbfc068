"""Spec files as people save and type them."""

import json

import pytest

from normlab.errors import Invalid, TooLarge
from normlab.limits import Limits
from normlab.spec import read_document
from tests.spec.planning import plan_text

YAML = """\
name: größe
dataset: digits
network:
  layers:
    - {type: flatten}
    - {type: linear}
training:
  steps: 100
  shuffle: false
  schedule: constant
  optimizer: {type: adamw, lr: 0.001}
"""
DOCUMENT = read_document(YAML.encode(), Limits())


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(YAML.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(YAML.encode("utf-16"), id="utf-16"),
        pytest.param(YAML.replace("\n", "\r\n"), id="crlf"),
        pytest.param(f"# A title\n---\n{YAML}\n\n---\n", id="markers"),
        pytest.param(YAML.replace("0.001", "1e-3").replace("100", "1E2"), id="exponents"),
        pytest.param(YAML.replace("0.001", "'1e-3'").replace("100", "0100"), id="quotes and a leading zero"),
        pytest.param(YAML.replace(" ", "\xa0"), id="no-break spaces"),
        pytest.param(YAML.replace("false", "No"), id="no"),
        pytest.param(
            YAML.replace("type", "Type").replace("adamw", "AdamW").replace("const", "Const"), id="case"
        ),
        pytest.param(YAML.replace("{type: flatten}", "flatten"), id="a bare type"),
        pytest.param(YAML.replace("type: adamw,", "<<: {type: adamw, lr: 5},"), id="a merge key"),
        pytest.param(YAML + "sweep:\nresources:\n", id="empty sections"),
        pytest.param(json.dumps(DOCUMENT, indent="\t").encode("utf-8-sig"), id="json with tabs"),
        pytest.param(json.dumps(DOCUMENT, indent="\t").replace("0.001", "0.001,"), id="a trailing comma"),
    ],
)
def test_a_variant_is_the_same_spec(content):
    assert plan_text(content).spec == plan_text(YAML).spec


@pytest.mark.parametrize("name", ["1.10", "007", "no", "2026-01-02", "true"])
def test_a_name_stays_as_typed(name):
    assert plan_text(YAML.replace("größe", name)).spec.name == name


@pytest.mark.parametrize("spelling", [".inf", "inf", "Infinity", "1e999"])
def test_an_infinite_p_travels_as_text(spelling):
    spec = plan_text(
        YAML.replace("{type: flatten}", f"flatten\n    - {{type: normalize_scale, p: {spelling}}}")
    ).spec

    assert spec.network.layers[1].p == float("inf")
    assert spec.model_dump(mode="json")["network"]["layers"][1]["p"] == "Infinity"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (YAML + "training: {}\n", "line 12: the key 'training' is given twice"),
        (YAML + "Training: {}\n", "training: is given twice"),
        ('{"dataset": "a", "dataset": "b"}', "the key 'dataset' is given twice"),
        (YAML.replace("  steps", "\tsteps"), "line 8, column 1: .* spaces, not tabs"),
        (YAML.replace("{type: flatten}", "{type: flatten"), "line 6, .* from line 5"),
        (f"```yaml\n{YAML}```", "line 1, column 1: .* at '```yaml'"),
        ('{\n  // why\n  "name": "a"\n}', "line 2: a comment starts with #"),
        (YAML.encode("cp1252"), "line 1 is not UTF-8"),
        (YAML.replace("digits", "dig\x01its"), "line 2 has a control character"),
        (YAML + "---\n" + YAML, "line 13: a second document"),
        ("name: !!python/object/apply:os.getcwd []", "line 1: a spec is plain data"),
        ("name: &loop [*loop]", "names no anchor"),
        ("? [1]\n: 2", "a key must be text"),
        ("<<: 3", "merges mappings only"),
        ('{"name": "\\ud800"}', "name: .* surrogate"),
        ("", "a spec is a mapping"),
        ("- 1", "a spec is a mapping"),
        pytest.param('{"priority": ' + "9" * 5000 + "}", "priority: ", id="5,000 digits"),
        pytest.param("[" * 900_000, "NORMLAB_MAX_NESTING", id="deep brackets"),
        pytest.param("- " * 400_000, "NORMLAB_MAX_NESTING", id="deep dashes"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(content, words):
    with pytest.raises(Invalid, match=words):
        plan_text(content)


def test_nesting_counts_through_aliases():
    chain = "".join(f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(100))

    with pytest.raises(Invalid, match="NORMLAB_MAX_NESTING"):
        plan_text(f"a0: &a0 []\n{chain}")


def test_size_counts_through_aliases():
    doubling = "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(60))

    with pytest.raises(TooLarge, match=r"aliases expanded.*NORMLAB_MAX_SPEC_BYTES"):
        plan_text(f"a0: &a0 []\n{doubling}")


def test_a_large_file_is_refused():
    with pytest.raises(TooLarge, match="NORMLAB_MAX_SPEC_BYTES"):
        plan_text(YAML + "#" * 1_000_000)
