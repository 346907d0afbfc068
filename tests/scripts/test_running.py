"""Scripts on a real worker."""

import io
import json
import os
import signal
import subprocess
import zipfile

import httpx
import pytest
from PIL import Image
from uv import find_uv_bin

from tests.scripts.conftest import REPORTING, as_root, have_ended, submit, wait_for_line, write

DETACHING = """
    import os, signal, subprocess, sys, time
    stubborn = "trap '' TERM; echo $$; exec sleep 600"
    shell = ["sh", "-c", 'setsid sh -c "$0" &', stubborn]
    stray = int(subprocess.Popen(shell, stdout=subprocess.PIPE).stdout.readline())
    print("processes:", os.getpid(), stray, os.getppid())
    time.sleep(float(sys.argv[1]))
"""


def page(service, path):
    return service.api.get(f"{service.url}{path}").raise_for_status().text


def test_a_plain_script_from_the_command_line(live, normlab, tmp_path):
    source = """
        import pathlib, sys
        print("10%\\r\\x1b[1m100%", *sys.argv[1:3], pathlib.Path(sys.argv[4], "manifest.json").exists())
        (folder := pathlib.Path(sys.argv[3], "a b")).mkdir()
        (folder / "<é>.txt").write_text("kept")
        (folder / "large").write_bytes(bytes(200_000))
        sys.exit(int(sys.argv[1]))
    """
    write(tmp_path, {"train.py": source, ".env": "A=1"})
    command = ["python", tmp_path / "train.py", "{status}", "{flag}", "{output}", "{dataset}"]
    options = ["--set", "status=3", "--set", "flag=True", "--dataset", "digits", "--wait"]
    said = normlab("run", *options, "--", *command, status=1)
    assert " 100% 3 True True\n" in said.out
    assert "such as a b/large, could not be kept" in said.out
    assert "exited with status 3" in said.out
    assert ".env is left out" in said.err

    run = live.get("/runs")["items"][0]
    assert (run["kind"], run["attempt"], run["dataset"]) == ("script", 1, "digits")
    assert {"torch", "normlab"} <= run["versions"].keys()
    assert zipfile.ZipFile(io.BytesIO(live.api.get(f"/runs/{run['id']}/code").content)).namelist() == [
        "train.py"
    ]
    normlab("outputs", run["id"], "-o", "saved")
    assert (tmp_path / "saved" / "a b" / "<é>.txt").read_text() == "kept"
    assert "&lt;é&gt;.txt" in page(live, f"/runs/{run['id']}")
    assert "succeeded" in normlab("rerun", run["id"], "--set", "status=0", "--wait").out


def test_track_is_the_queued_run(live):
    source = """
        import normlab, torch
        with normlab.track(torch.nn.BatchNorm1d(2), "another name", total_steps=3, rank_by="score") as run:
            for step in (1, 2, 3):
                run.log({"score": run.parameters["gain"] * step + run.seed}, step=step)
            run.log_image("a/mask", torch.tensor([[[0.0, 1.0]]]))
            run.save("best")
        print("id:", run.id)
    """
    before = len(live.get("/experiments")["items"])
    run = live.wait_for(submit(live, source, sweep={"gain": [2]}, seeds=[10]))
    assert (run["score"], run["step"], run["total_steps"], run["missing"]) == (16, 3, 3, [])
    assert wait_for_line(live, run["id"], "id: ") == str(run["id"])
    assert len(live.get("/experiments")["items"]) == before + 1
    assert live.get(f"/runs/{run['id']}/statistics")["items"]
    assert live.download(run["id"], "model.safetensors")
    image = live.api.get(f"/runs/{run['id']}/outputs/images/a_mask/000000003.png")
    assert Image.open(io.BytesIO(image.content)).tobytes() == b"\0\xff"
    assert "a_mask, step 3" in page(live, f"/runs/{run['id']}")
    assert live.api.post(f"/runs/{run['id']}/continue", json={}).status_code == 409


def test_a_sweep_is_tuned_and_judged(live, normlab, tmp_path):
    source = """
        import math, sys, reporting
        norm, seed, lr = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
        reporting.log(1, {"batch_norm": 2, "group_norm": 1}[norm] + abs(math.log10(lr) + 3) + seed / 1000)
    """
    write(tmp_path, {"train.py": source, "reporting.py": REPORTING})
    options = [
        "--sweep",
        "norm=batch_norm,group_norm",
        "--seeds",
        3,
        "--tune",
        "lr=1e-4:1:log",
        "--trials",
        3,
    ]
    said = normlab("run", *options, "--wait", "--", "python", "train.py", "{norm}", "{seed}", "{lr}")
    assert "Use group_norm" in said.out
    experiment = live.get(f"/experiments/{live.get('/experiments')['items'][0]['id']}")
    assert [run["tuned"] for run in experiment["runs"]] == [{"lr": 0.001}] * 6
    assert "Use group_norm" in page(live, f"/experiments/{experiment['id']}")
    page(live, "/compare?" + "&".join(f"run={run['id']}" for run in experiment["runs"]))


def test_seeds_that_change_nothing_prove_nothing(live):
    source = "import sys, reporting; reporting.log(1, float(sys.argv[1]))"
    run = live.get(f"/runs/{submit(live, source, '{loss}', sweep={'loss': [1, 1.001]}, seeds=[0, 1, 2])}")
    for offset in range(6):
        live.wait_for(run["id"] + offset)
    summary = live.get(f"/experiments/{run['experiment_id']}/summary")
    assert "best" not in [each["standing"] for each in summary["comparisons"][0]["contenders"]]
    assert "same curve" in summary["warnings"][0]["message"]


def test_a_hopeless_trial_is_stopped(live):
    source = """
        import sys, time, reporting
        for step in range(1, 9):
            reporting.log(step, float(sys.argv[1]) / step)
            if sys.argv[1] == "9" and step == 2:
                time.sleep(600)
    """
    run = live.wait_for(submit(live, source, "{loss}", tune={"loss": [1, 2, 3, 9]}))
    (point,) = live.get(f"/experiments/{run['experiment_id']}/summary")["items"]
    assert [trial["result"]["outcome"] for trial in point["trials"]] == ["completed"] * 3 + ["pruned"]
    assert point["trials"][1]["result"]["curve"] == [1, 0.5, pytest.approx(1 / 3)]


def test_tuning_without_a_score_fails_and_says_why(live):
    run = live.wait_for(submit(live, "", "{lr}", tune={"lr": [1, 2]}), "failed")
    assert "No trial has a score" in run["error"]["message"]


def test_a_pause_lets_it_save_even_behind_a_shell(live):
    source = """
        import os, pathlib, signal, sys, time
        if (state := pathlib.Path(os.environ["NORMLAB_OUTPUT_DIR"], "deep/state")).exists():
            state.write_text(state.read_text() + ", and resumed")
            sys.exit()
        def save(*_):
            time.sleep(0.3)
            state.parent.mkdir()
            state.write_text("saved")
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        print("waiting")
        time.sleep(600)
    """
    run_id = submit(live, source, script={"command": ["sh", "-c", "python train.py; true"]})
    wait_for_line(live, run_id, "waiting")
    live.post(f"/runs/{run_id}/pause")
    live.wait_for(run_id, "paused")
    live.post(f"/runs/{run_id}/resume")
    assert live.wait_for(run_id)["attempt"] == 2
    assert live.api.get(f"/runs/{run_id}/outputs/deep/state").text == "saved, and resumed"


def test_no_process_outlives_its_attempt(live):
    run_id = submit(live, DETACHING, "0")
    live.wait_for(run_id)
    assert have_ended(*wait_for_line(live, run_id, "processes:").split())

    run_id, earlier = submit(live, DETACHING, "600"), []
    for attempt, victim in enumerate([0, 2, None], 1):  # The script, then its keeper, and then a cancel.
        processes = wait_for_line(live, run_id, "processes:", attempt).split()
        assert have_ended(*earlier)
        earlier += processes
        if victim is not None:
            os.kill(int(processes[victim]), signal.SIGKILL)
    live.post(f"/runs/{run_id}/cancel")
    assert [each["cause"] for each in live.wait_for(run_id, "cancelled")["interruptions"]] == ["crash"] * 2
    assert have_ended(*earlier)


def test_its_token_is_good_only_for_its_own_run_while_that_lasts(live):
    source = """
        import json, os, sys
        from reporting import ask
        own, key = os.environ["NORMLAB_RUN_ID"], os.environ["NORMLAB_RUN_KEY"]
        print("answers:", json.dumps([
            ask("GET", f"/runs/{own}"), ask("POST", f"/tracking/{key}/events", {"events": []}),
            ask("GET", f"/runs/{own}0"), ask("GET", "/runs"), ask("GET", "/datasets"), ask("POST", "/tokens"),
            ask("POST", f"/runs/{own}/rerun"),
            ask("POST", "/tracking/another-runs-key/events", {"events": []}),
        ]))
        print("token:", os.environ["NORMLAB_TOKEN"], os.environ["NORMLAB_TOKEN"][::-1], key)
    """
    live.api.put("/tracking/another-runs-key", json={"name": "other"}).raise_for_status()
    live.wait_for(run_id := submit(live, source))
    assert json.loads(wait_for_line(live, run_id, "answers:")) == [200, 200, *[403] * 6]
    shown, backwards, key = wait_for_line(live, run_id, "token:").split()
    assert shown == "[hidden]"
    headers = {"Authorization": f"Bearer {backwards[::-1]}"}
    assert httpx.get(f"{live.url}/api/v1/runs/{run_id}", headers=headers).status_code == 401
    assert live.api.post(f"/tracking/{key}/events", json={}).status_code == 403


@as_root
def test_a_members_script_reaches_nothing_of_the_services(live):
    source = """
        import json, os, sys
        secret, output = sys.argv[1:]
        readable = [os.access(path, os.R_OK) for path in (secret, f"/proc/{os.getppid()}/environ", "../..")]
        print("seen:", json.dumps([os.getuid(), os.getgroups(), readable, sorted(os.environ)]))
        os.symlink(secret, f"{output}/file")
        os.symlink(os.path.dirname(secret), f"{output}/folder")
    """
    token = live.post("/users", {"name": "alice", "role": "member"})["token"]
    run_id = submit(live, source, str(live.data_dir / "normlab.sqlite"), "{output}", token=token)
    live.wait_for(run_id)
    user, groups, readable, names = json.loads(wait_for_line(live, run_id, "seen:"))
    assert (user > 60_000, groups, readable) == (True, [], [False] * 3)
    assert not {"NORMLAB_DATA_DIR", "NORMLAB_SCRIPT_DIR", "PYTEST_VERSION"} & set(names)
    assert live.get(f"/runs/{run_id}/outputs")["items"] == []
    assert "'file' is no plain file" in live.run_log(run_id)


def write_wheel(folder, version):
    about = f"tiny-{version}.dist-info"
    with zipfile.ZipFile(folder / f"tiny-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", f"VERSION = {version!r}")
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")


def test_uv_builds_an_environment_once_and_its_failure_fails_the_run(live, normlab, tmp_path):
    def run(*options, status=0):
        return normlab("run", "--wait", *options, "--", "python", "train.py", status=status).out

    source = "import importlib.util as u, tiny; print('found', tiny.VERSION, u.find_spec('torch'))"
    write(tmp_path, {"train.py": source, "needs.txt": "--no-index\n--find-links .\ntiny==1.0"})
    write_wheel(tmp_path, "1.0")
    first, again = run("-r", "needs.txt"), run("-r", "needs.txt")
    assert ("+ tiny==1.0" in first, "+ tiny==1.0" in again, "found 1.0 None" in again) == (True, False, True)
    assert live.get("/runs")["items"][0]["versions"].keys() == {"tiny", "normlab"}

    write(tmp_path, {"needs.txt": "--no-index\n--find-links .\ntiny==2.0"})
    run("-r", "needs.txt", status=1)
    error = live.get("/runs")["items"][0]["error"]
    assert error["code"] == "install_failed"
    assert "tiny==2.0" in error["message"]

    write_wheel(tmp_path, "2.0")
    project = """
        [project]
        name = "mine"
        version = "0"
        dependencies = ["tiny"]
        [tool.uv.sources]
        tiny = {path = "tiny-2.0-py3-none-any.whl"}
    """
    write(tmp_path, {"pyproject.toml": project})
    subprocess.run([find_uv_bin(), "lock", "--offline", "--no-cache"], check=True, capture_output=True)
    assert "found 2.0 None" in run()
