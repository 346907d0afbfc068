"""The service beside a card whose driver is too old for this PyTorch."""

import os
import re
import signal
import subprocess
import sys

import httpx
import pytest
import torch

from tests.support.live import Command, is_gone
from tests.support.programs import find_program
from tests.support.waiting import PATIENCE_SECONDS, eventually

pytestmark = pytest.mark.slow

# NVML counts one card, and the CUDA driver says that it is for CUDA 11.4.
OLD_DRIVER = """
extern "C" {
int nvmlInit() { return 0; }
int nvmlDeviceGetCount_v2(int* count) { *count = 1; return 0; }
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = 11040; return 0; }
}
"""


@pytest.fixture(autouse=True)
def _old_driver(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if torch.version.cuda is None:  # Such a build never asks the driver.
        (tmp_path / "sitecustomize.py").write_text("import torch; torch.cuda.device_count = lambda: 1")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for library in ("libnvidia-ml.so.1", "libcuda.so.1"):
        build = [
            find_program("g++", package="g++"),
            "-shared",
            "-fPIC",
            "-xc++",
            "-",
            "-o",
            tmp_path / library,
        ]
        subprocess.run(build, input=OLD_DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)


def test_the_demo_trains_on_the_cpu_says_why_keeps_serving_and_stops_quietly(tmp_path):
    count = subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
    assert int(count) == 1
    with Command(["demo", "--port", 0], tmp_path / "demo.log", data_dir=tmp_path / "data") as demo:
        eventually(lambda: "Still serving" in demo.log(), demo.log)
        log = demo.log()
        assert float(re.search(r"([0-9.]+)% test accuracy", log)[1]) >= 97
        assert "cuda:0 IS LEFT OUT" in log
        assert torch.version.cuda is None or re.search(
            r"too old.*needs NVIDIA's driver 5\d\d", log, re.DOTALL
        )
        assert httpx.get(re.search(r"Dashboard: (\S+)\n", log)[1] + "/healthz").is_success
        family = demo.family()

        demo.process.send_signal(signal.SIGINT)

        assert demo.process.wait(PATIENCE_SECONDS) == 0
        assert demo.log() == log
        eventually(lambda: all(map(is_gone, family)), "its processes to end")


def test_a_service_that_must_use_a_gpu_stops_and_says_why(tmp_path):
    arguments = ["serve", "--port", 0, "--device", "cuda"]
    with Command(arguments, tmp_path / "serve.log", data_dir=tmp_path / "data") as serve:
        assert serve.process.wait(PATIENCE_SECONDS) == 1
    assert "cuda:0 IS LEFT OUT" in serve.log()
    assert serve.log().splitlines()[-1].startswith("Error: --device cuda needs a GPU")
    assert "Traceback" not in serve.log()
