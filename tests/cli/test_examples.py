"""The examples, the demo and the manual's snippets all run."""

import re
import runpy
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from normlab.limits import Limits
from normlab.spec import apply_patch, plan_experiment, read_document
from tests.comparison.test_learning_rates import SERIES, SIGNALS, TEXT
from tests.support.live import Command
from tests.support.waiting import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def snippet(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def changes(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def test_the_comparison_of_norms(normlab, client):
    spec = EXAMPLES / "compare-norms.yaml"
    small = changes("training.steps=10", "training.batch_size=2", "seeds=[0]", "trials=1")

    full = client.validate(spec)
    printed = normlab("submit", spec, *small, "--wait").out

    assert (full.runs, full.trials, full.warnings) == (45, 120, [])
    assert printed.count(") succeeded with") == 5
    assert re.search(r"^group_norm\(groups=4\) +0\.01 ", printed, re.MULTILINE)


def test_the_images(normlab, client):
    pixels = np.random.default_rng(0).integers(256, size=(200, 12, 12), dtype=np.uint8)
    for index, image in enumerate(pixels):
        folder = Path("images", "ab"[index % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    client.add_dataset("images", "example-images")
    small = changes(
        "dataset=example-images", "training.steps=3", "training.warmup_steps=1", "network.preset.depth=8"
    )

    assert ") succeeded with" in normlab("submit", EXAMPLES / "images.yaml", *small, "--wait").out


PAPERS = sorted(EXAMPLES.glob("papers/*.yaml"))
ON_IMAGES = [path for path in PAPERS if "dataset: fashion-mnist" in path.read_text()]


@pytest.mark.parametrize(
    "spec", [each for each in PAPERS if each not in ON_IMAGES], ids=lambda path: path.stem
)
def test_a_paper_on_sequences_is_planned_without_a_warning(spec):
    planned = plan_experiment(
        read_document(spec.read_bytes(), Limits()),
        lambda name: {"shakespeare": TEXT, "etth2": SERIES}.get(name, SIGNALS),
        Limits(),
    )

    assert planned.warnings == []


@pytest.mark.parametrize("spec", ON_IMAGES, ids=lambda path: path.stem)
def test_a_paper(normlab, client, spec):
    small = changes("dataset=digits", "training.steps=3", "training.warmup_steps=1", "seeds=[0]")
    if "tune:" in spec.read_text():
        small += changes("trials=1")
    document = read_document(spec.read_bytes(), Limits())
    if "training.batch_size" in document.get("sweep", {}):
        # Every batch size takes the same path, so all are checked and one is trained.
        client.validate(apply_patch(document, {"dataset": "digits", "training.warmup_steps": 1}))
        small += changes("training.batch_size=2")

    assert ") succeeded with" in normlab("submit", spec, *small, "--wait").out


def test_the_table(client, capsys):
    runpy.run_path(str(EXAMPLES / "table.py"))

    assert capsys.readouterr().out.endswith("Predictions: class_0 class_1 class_2\n")


def test_the_sick_model_is_repaired(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    names = runpy.run_path(str(EXAMPLES / "eval_mode.py"))

    assert capsys.readouterr().out.startswith("error: stale_statistics")
    assert names["right"] / len(names["val_set"]) > 0.95 > names["report"].scores.running + 0.1
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_the_own_loop_fills_the_dashboard(client, monkeypatch, tmp_path):
    monkeypatch.setenv("NORMLAB_URL", client.url)
    monkeypatch.setenv("NORMLAB_SPOOL_DIR", str(tmp_path))

    runpy.run_path(str(EXAMPLES / "own_loop.py"))

    experiment = client.experiment(client.experiments(search="own-loop")[0].id)
    assert [run.health != "healthy" for run in experiment.runs] == [False, False, True, True]
    assert client.summary(experiment.id).ranking == [1, 0]


@pytest.mark.parametrize(("page", "runs"), [("spec.md", 1), ("sweeps.md", 12), ("tuning.md", 18)])
def test_the_manuals_specs(idle, page, runs):
    validation = idle.validate(snippet(page, "yaml").encode())

    assert (validation.runs, validation.warnings) == (runs, [])


def test_the_manuals_python(client, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    exec(snippet("client.md", "python"), {})

    assert (tmp_path / "best-model/model.pt2").is_file()


def test_the_demos_spec_reaches_97_percent(client):
    experiment = client.submit(resources.files("normlab.cli").joinpath("demo.yaml").read_bytes())

    (run,) = client.wait(experiment.id, timeout=PATIENCE_SECONDS).runs

    assert (run.backend, run.health, experiment.warnings) in [("cpu", "healthy", []), ("cuda", "healthy", [])]
    assert run.results.test_accuracy >= 0.97


@pytest.mark.slow
def test_the_doctor_checks_the_cpu(tmp_path):
    with Command(["doctor"], tmp_path / "doctor.log") as doctor:
        assert doctor.process.wait(PATIENCE_SECONDS) == 0
        assert "cpu" in doctor.log()
