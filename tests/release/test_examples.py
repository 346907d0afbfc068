"""The last release's documented examples, run by this version.

They run as they were written, on small stand-ins for the user's data. Only what names that data is replaced,
and training is cut short. When a change breaks one on purpose, list it in `INTENDED_BREAKS` and
give its upgrade step in the changelog.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import normlab
import normlab_kernels
from normlab.cli import main
from tests.release.examples import recorded_examples
from tests.release.record import SEQUENCE_NETWORKS
from tests.release.sequences import write_sequences
from tests.support.live import LiveService
from tests.support.models import fine_tuning_spec, upload
from tests.support.programs import find_program, free_port
from tests.support.specs import tiny_spec
from tests.support.waiting import PATIENCE_SECONDS

EXAMPLES = recorded_examples()

# An example's name, and what users gain from its break. It must then fail.
INTENDED_BREAKS = {}

# Lines of a shell example that are not run. Of normlab's own commands, the options are still checked.
NOT_RUN = [
    r"(\w+=\S+ )?(make|docker|for|export|rsync|compute-sanitizer|pip|python -m benchmarks)\b",  # Other tools.
    r"(\w+=\S+ )?normlab (serve|worker|\w+ fetch)\b|curl -O https",  # They never end, or need the internet.
    r"(\w+=\S+ python|torchrun) |normlab run --(sweep|nodes)",  # Their scripts have tests of their own.
    r"normlab (summary \d+ --separate|tokens revoke|trash restore)",  # They name what no example makes.
    r"NORMLAB_PROXY",  # Settings.
]
# These cannot run alone: they leave code out, extend internal classes, or need other files.
FRAGMENTS = [
    *("architecture-1.py", "scripts-3.py", "scripts-5.py", "tracking-3.py"),
    *("examples/papers/etth2.py", "examples/unet/train.py"),
]
SIGNATURES = ["layers-2.py", "layers-4.py", "layers-6.py", "layers-8.py", "layers-9.py", "layers-10.py"]
SCRIPTS = ["README-4.sh", "tracking-5.sh"]  # Their lines build on each other.

# The run whose id and checkpoint an example is given, where it is not the one on digits.
RUN_OF = {
    **dict.fromkeys(["checkpoints-1.py", "fine-tuning-4.py", "fine-tuning-7.yaml"], "photos"),
    **dict.fromkeys(["README-3.sh", "tutorial-4.sh", "tutorial-5.sh", "tutorial-6.py"], "table"),
    **dict.fromkeys(["predictions-1.sh", "predictions-2.py", "predictions-4.sh", "publishing-1.sh"], "table"),
    "scripts-4.sh": "script",
    "sequences-4.sh": "series",
    "sequences-5.py": "text",
}
PRINTS = {
    "README-4.sh": '"succeeded"',
    "checkpoints-1.py": "class-",
    "eval-mode-2.sh": "stale",
    "examples/eval_mode.py": "stale_statistics",
    "examples/table.py": "Predictions: class_0 class_1 class_2",
    "examples/torchrun_batch_norm.py": "held-out accuracy with 1 ranks: 0.9",
    "predictions-3.sh": "ROMEO:",
    "predictions-4.sh": '"status":"succeeded"',
    "publishing-2.sh": "probability_yes",
    "scripts-4.sh": "result.txt",
}
ONE_SHORT_RUN = [
    *("--set=seeds=[0]", "--set=sweep=null", "--set=tune=null"),
    *("--set=training.epochs=null", "--set=training.steps=2", "--set=training.warmup_steps=1"),
]
LEFT_IN_THE_QUEUE = ["--no-wait", "--set=resources.device=cuda"]


def examples(suffix):
    return [
        pytest.param(name, marks=pytest.mark.xfail(reason=INTENDED_BREAKS[name], strict=True))
        if name in INTENDED_BREAKS
        else name
        for name in EXAMPLES
        if name.endswith(suffix) and name not in FRAGMENTS
    ]


def write_user_files(folder):
    random = np.random.default_rng(0)
    age = random.integers(18, 80, 300)
    incomes = [f"${value:,.2f}" for value in random.uniform(1000, 9000, 300)]
    customers = pd.DataFrame({"age": age, "income": incomes, "churned": np.where(age > 60, "yes", "no")})
    customers.to_csv(folder / "customers.csv", index=False)
    customers.head().to_csv(folder / "new.csv", index=False)
    customers.rename(columns={"churned": "species", "age": "year"}).to_csv(
        folder / "penguins.csv", index=False
    )
    houses = customers.assign(year=age + 1900, price=random.uniform(1e5, 9e5, 300).round())
    houses.to_csv(folder / "houses.csv", index=False)
    beats = pd.DataFrame(random.normal(size=(60, 20))).add_prefix("t").assign(**{"class": ["a", "b"] * 30})
    beats.to_csv(folder / "beats.csv", index=False)
    write_sequences(folder)
    shutil.copy(folder / "plays.txt", folder / "shakespeare.txt")
    shutil.copy(folder / "load.csv", folder / "recent.csv")
    (folder / "code").mkdir()
    (folder / "code/requirements.txt").touch()
    for path in (folder / "train.py", folder / "code/train.py"):
        path.write_text("import os\nopen(os.environ['NORMLAB_OUTPUT_DIR'] + '/result.txt', 'w').close()")
    shutil.make_archive(folder / "code", "zip", folder / "code")
    for index, pixels in enumerate(random.integers(256, size=(200, 12, 12, 3), dtype=np.uint8)):
        (folder / f"photos/class-{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"photos/class-{index % 2}/{index}.png")
    Image.fromarray(pixels).save(folder / "photo.jpg")
    clothes = random.integers(256, size=(5000, 4, 4), dtype=np.uint8)
    np.savez(folder / "clothes.npz", x=clothes, y=np.arange(len(clothes)) % 10)
    (folder / "spool").mkdir()


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """A service, and the files, datasets and runs that the examples take for granted."""
    files = tmp_path_factory.mktemp("files")
    write_user_files(files)
    with (
        LiveService(tmp_path_factory.mktemp("examples"), worker_cores=1, run_code=1) as service,
        normlab.Client(service.url) as client,
    ):
        client.add_dataset(files / "customers.csv", "transactions", label="churned")
        client.add_dataset(files / "photos", "photos")
        client.add_dataset(files / "clothes.npz", "fashion-mnist")
        client.add_dataset(files / "houses.csv", "houses", label="price")
        client.add_dataset(files / "penguins.csv", "penguins", label="species")
        client.add_dataset(files / "shakespeare.txt", "shakespeare", task="text")
        client.add_dataset(files / "GunPoint", "gunpoint")
        client.add_dataset(
            files / "load.csv", "load", task="forecast", label="demand", horizon=24, lookback=168
        )
        client.add_user("bob")
        code = client.upload_code(files / "code")
        for name in ("resnet18", "resnet18.a1_in1k"):
            upload(service.api, name).raise_for_status()
        stale = {"preset": "mlp", "norm": {"type": "batch_norm", "momentum": 1e-4}}
        specs = {
            "digits": tiny_spec(100, network=stale),
            "table": tiny_spec(dataset="transactions"),
            "photos": fine_tuning_spec("resnet18") | {"dataset": "photos"},
            "text": tiny_spec(2, dataset="shakespeare", network=SEQUENCE_NETWORKS["text"]),
            "series": tiny_spec(2, dataset="load", network=SEQUENCE_NETWORKS["series"]),
            "script": {"script": {"command": "python train.py", "code": code}},
        }
        runs = {name: service.train(spec)["id"] for name, spec in specs.items()}
        prediction = client.start_prediction(runs["table"], files / "new.csv")
        client.wait_for_prediction(prediction.id)
        client.publish(runs["table"], "churn")
        yield SimpleNamespace(files=files, client=client, runs=runs, prediction=prediction.id, code=code)


@pytest.fixture
def text(name, user, tmp_path, monkeypatch):
    """The example's text, once the working folder holds all that it needs."""
    run_id = user.runs[RUN_OF.get(name, "digits")]
    replacements = {
        r"(?<=generate )12|12(?=/generate)": user.runs["text"],
        r"(normlab \w+ |run: |run-|runs/|predict\()(7|12|15|31|41|113)\b": rf"\g<1>{run_id}",
        r"(?<=predictions/)7": user.prediction,
        r"(?<=dataset[:=])( ?)(ants-and-bees|my-photos|other-photos)": r"\1photos",
        r"(?<=name=)houses": "more-houses",
        "dataset: etth2": "dataset: load",
        ", italypowerdemand, arrowhead": "",
        "(users remove alice|trash empty)": r"\1 --yes",
        "(tokens (add laptop|list))": r"\1 --user bob",
        r"alice(?= --max| --since)": "bob",
        "9f2c…": user.code,
        r'(?<=create_model\(")resnet18': "test_resnet",
        "groups: 32": "groups: 8",  # The stand-in for ResNet-18 is narrower.
        r"(http://127\.0\.0\.1|localhost):8000": user.client.url,
    }
    monkeypatch.chdir(shutil.copytree(user.files, tmp_path / "work"))
    monkeypatch.setenv("NORMLAB_URL", user.client.url)
    monkeypatch.setenv("NORMLAB_SPOOL_DIR", str(tmp_path / "spool"))
    for path, example in (EXAMPLES | {"spec.yaml": EXAMPLES["fine-tuning-3.yaml"]}).items():
        for pattern, replacement in replacements.items():
            example = re.sub(pattern, str(replacement), example)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(example)
    for folder in (".", f"run-{run_id}-best") if RUN_OF.get(name) != "script" else ():
        user.client.download(run_id, folder)
    yield Path(name).read_text()
    for experiment in user.client.experiments(status=["queued"]):
        user.client.cancel_experiment(experiment.id)


def command(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(arguments))
    assert not ending.value.code, arguments


def bash(script):
    find_program("curl", package="curl")
    setup = """
        curl() { command curl --fail-with-body "$@"; }
        uuidgen() { python3 -c 'import uuid; print(uuid.uuid4())'; }
    """
    subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", setup + script], check=True, timeout=PATIENCE_SECONDS
    )


def run_line(line):
    words = [word for word in shlex.split(line, comments=True) if not word.startswith("NORMLAB_")]
    if any(re.match(pattern, line) for pattern in NOT_RUN):
        if words[:1] == ["normlab"]:
            command(*words[1 : words.index("--") if "--" in words else None], "--help")
    elif words[0] == "normlab":
        added = {"submit": ONE_SHORT_RUN, "train": ONE_SHORT_RUN, "compare": LEFT_IN_THE_QUEUE}
        if words[1:3] == ["datasets", "add"]:  # Several pages use one name.
            added["datasets"] = ["--name", uuid.uuid4().hex]
        command(*words[1:], *added.get(words[1], []))
    else:
        bash(line)


@pytest.mark.parametrize("name", examples(".sh"))
def test_a_shell_example(name, text, capfd):
    if name in SCRIPTS:
        bash(text)
    else:
        for line in filter(None, text.splitlines()):
            run_line(line)

    assert PRINTS.get(name, "") in capfd.readouterr().out


@pytest.mark.parametrize("name", examples(".yaml"))
def test_a_spec(name, text):
    stand_in = ["--set=dataset=transactions"] if "dataset: wine" in text else []
    if name == "nodes-1.yaml":
        stand_in = ["--set=dataset=digits", "--set=network.preset=mlp"]
    command("validate", name, *stand_in)
    if not name.startswith(("examples/", "nodes", "scripts")):  # Other tests train those.
        command("submit", name, "--wait", *ONE_SHORT_RUN)


def users_variables(client):
    """What a fragment of Python takes from the program around it."""
    import lightning

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    x = torch.randn(64, 4)
    loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 16)
    variables = SimpleNamespace(
        lightning=lightning,
        normlab=normlab,
        safetensors=safetensors,
        timm=timm,
        torch=torch,
        model=model,
        detector=model,
        norm=normlab_kernels.BatchNorm1d(4),
        client=client,
        train_loader=loader,
        val_loader=loader,
        batches=loader,
        x=x,
        loss=torch.tensor(0.5),
        mean_best_iou=lambda outputs, targets: (outputs.argmax(1) == targets).float().mean(),
    )
    return vars(variables)


def as_calls(signatures):
    """A signature is a call with its defaults, once it has no `*` and its first argument has a value."""
    return (
        "from normlab_kernels import *\nnum_features = num_channels = normalized_shape = num_groups = 4\n"
        + signatures.replace("*, ", "")
    )


@pytest.mark.parametrize("name", examples(".py"))
def test_a_python_example(name, text, user, capfd, monkeypatch):
    one_rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
    for variable, value in (one_rank | {"MASTER_PORT": free_port()}).items():
        monkeypatch.setenv(variable, str(value))
    if name in SIGNATURES:
        Path(name).write_text(as_calls(text))

    monkeypatch.syspath_prepend(Path(name).parent)

    runpy.run_path(name, users_variables(user.client), "__main__")

    assert PRINTS.get(name, "") in capfd.readouterr().out


def test_the_tables_above_name_only_examples_that_exist():
    assert {*INTENDED_BREAKS, *FRAGMENTS, *SIGNATURES, *SCRIPTS, *RUN_OF, *PRINTS} <= EXAMPLES.keys()
