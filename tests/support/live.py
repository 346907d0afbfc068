"""normlab's real processes, started as a user starts them."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.programs import free_port
from tests.support.waiting import PATIENCE_SECONDS, eventually

NORMLAB = str(Path(sys.executable).with_name("normlab"))
FINISHED = ("succeeded", "failed", "cancelled")


class Command:
    """A running `normlab` command. Keyword arguments are settings, without their prefix."""

    def __init__(self, arguments, log, **settings):
        self.arguments = [str(argument) for argument in arguments]
        self.log_path = log
        self.environment = {f"NORMLAB_{name.upper()}": str(value) for name, value in settings.items()}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [NORMLAB, *self.arguments],
                env=os.environ | self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self):
        family = self.family()
        try:
            self.process.terminate()
            self.process.wait(PATIENCE_SECONDS)
        finally:
            kill(family)

    def kill(self):
        """`kill -9` of it and of all that it started."""
        kill(self.family())
        self.process.wait()

    def family(self, module=""):
        """This process and its descendants, or those of them that run a Python module."""
        if self.process.poll() is not None:
            return []
        root, found = psutil.Process(self.process.pid), []
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                if not module or module in process.cmdline():
                    found.append(process)
        return found

    def log(self):
        return self.log_path.read_text()


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class LiveService(Command):
    """`normlab serve` on a free port. `api` is an HTTP client rooted at /api/v1."""

    def __init__(self, folder, workers=1, **settings):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.data_dir = settings.setdefault("data_dir", folder / "data")
        headers = {"Authorization": f"Bearer {settings['token']}"} if "token" in settings else {}
        self.api = httpx.Client(base_url=f"{self.url}/api/v1", headers=headers, timeout=PATIENCE_SECONDS)
        super().__init__(["serve", "--port", port, "--workers", workers], folder / "serve.log", **settings)

    def __exit__(self, *error):
        self.api.close()
        super().__exit__(*error)

    def start(self):
        super().start()
        eventually(self._answers, "the service to answer")

    def get(self, path, **query):
        return self.api.get(path, params=query).raise_for_status().json()

    def post(self, path, body=None):
        answer = self.api.post(path, json=body)
        assert answer.is_success, answer.text
        return answer.json()

    def submit(self, spec):
        """The ids of its runs."""
        return [run["id"] for run in self.post("/experiments", spec)["runs"]]

    def wait_until(self, run_id, condition):
        """The run, once `condition(run)` holds. A run that finishes first fails the test."""

        def probe():
            run = self.get(f"/runs/{run_id}")
            assert condition(run) or run["status"] not in FINISHED, self._report(run_id)
            return condition(run) and run

        return eventually(probe, lambda: self._report(run_id))

    def wait_for(self, run_id, status="succeeded"):
        return self.wait_until(run_id, lambda run: run["status"] == status)

    def train(self, spec, status="succeeded"):
        """Submit a spec of one run, and return that run once it has this status."""
        (run_id,) = self.submit(spec)
        return self.wait_for(run_id, status)

    def download(self, run_id, file, ref="best"):
        return self.api.get(f"/runs/{run_id}/checkpoints/{ref}/{file}").raise_for_status().content

    def run_log(self, run_id):
        return self.api.get(f"/runs/{run_id}/logs").raise_for_status().text

    def _answers(self):
        assert self.process.poll() is None, self.log()
        with suppress(httpx.TransportError):
            return self.api.get(f"{self.url}/healthz").is_success

    def _report(self, run_id):
        return f"{self.get(f'/runs/{run_id}')}\n{self.run_log(run_id)}\n{self.log()[-4000:]}"
