import os
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from normlab import Client
from tests.cli.conftest import normlab as normlab
from tests.support.live import LiveService, is_gone
from tests.support.waiting import eventually

TOKEN = "the-token-of-the-service"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a script as another user")

# What a script in any language could do. It saves these tests the import of PyTorch.
REPORTING = """
import json, os, urllib.error, urllib.request

def ask(method, path, body=None):
    request = urllib.request.Request(
        f"{os.environ['NORMLAB_URL']}/api/v1{path}", body and json.dumps(body).encode(), method=method,
        headers={"Authorization": f"Bearer {os.environ['NORMLAB_TOKEN']}"},
    )
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
    except urllib.error.HTTPError as error:
        return error.code

def log(step, loss):
    event = {"kind": "progress", "step": step, "series": {"val/loss": {"steps": [step], "values": [loss]}}}
    assert ask("POST", f"/tracking/{os.environ['NORMLAB_RUN_KEY']}/events", {"events": [event]}) == 200
"""


@pytest.fixture(scope="package")
def script_dir():
    """Not under pytest's own folder, which other users cannot enter."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="package")
def running_code(tmp_path_factory, script_dir):
    settings = {"run_code": 1, "script_dir": script_dir, "token": TOKEN, "worker_cores": 2}
    with LiveService(tmp_path_factory.mktemp("scripts"), max_output_bytes=100_000, **settings) as live:
        eventually(lambda: live.get("/workers")["items"], live.log)
        yield live


@pytest.fixture
def live(running_code, monkeypatch):
    monkeypatch.setenv("NORMLAB_URL", running_code.url)
    monkeypatch.setenv("NORMLAB_TOKEN", TOKEN)
    return running_code


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def submit(service, source, *arguments, files=None, token=TOKEN, script=None, **fields):
    """The id of the first run of `source`, as train.py."""
    with tempfile.TemporaryDirectory() as folder, Client(service.url, token) as client:
        code = client.upload_code(
            write(Path(folder), {"train.py": source, "reporting.py": REPORTING, **(files or {})})
        )
        script = {"command": ["python", "train.py", *arguments], "code": code, **(script or {})}
        return client.submit({"script": script, "resources": {"threads": 1}, **fields}).runs[0].id


def wait_for_line(service, run_id, text, count=1):
    service.wait_until(run_id, lambda _: service.run_log(run_id).count(text) >= count)
    return [line.partition(text)[2] for line in service.run_log(run_id).splitlines() if text in line][-1]


def have_ended(*ids):
    for pid in ids:
        with suppress(psutil.NoSuchProcess):
            if not is_gone(psutil.Process(int(pid))):
                return False
    return True
