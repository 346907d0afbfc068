"""What users ask for meanwhile. The first piece of each kind meets no fault, and the others must match it."""

import hashlib
import os
import subprocess
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import safetensors.torch
import torch

import normlab
from tests.support.live import FINISHED, NORMLAB, LiveService
from tests.support.recovery import fingerprint, sturdy_spec
from tests.support.specs import tiny_spec
from tests.support.tables import price_table
from tests.support.waiting import eventually
from tests.tracking.conftest import Loop

POLL_SECONDS = 0.25
SEEDS = 8


class Workload(ABC):
    """Each has an account of its own."""

    def __init__(self, service: LiveService, folder: Path) -> None:
        self.service, self.folder = service, folder
        self.done: list[Any] = []
        self.user = type(self).__name__.lower()
        self.token = service.post("/users", {"name": self.user, "role": "member"})["token"]

    @abstractmethod
    def work(self) -> Any:
        """Do one piece of work to its end, and return what identifies it."""

    @abstractmethod
    def outcome(self, piece: Any) -> Any:
        """What has to be the same for every piece. None if it did not succeed."""

    @abstractmethod
    def stored(self) -> int:
        """How many pieces the service has."""

    def finish(self) -> None:  # noqa: B027
        """Once the faults are over."""

    def ask(self, method: str, path: str, **request: Any) -> Any:
        """As a careful script does: again and again, with one key, until there is an answer."""
        headers = {"Idempotency-Key": uuid.uuid4().hex, "Authorization": f"Bearer {self.token}"}

        def answered() -> httpx.Response | None:
            with suppress(httpx.TransportError):
                if (
                    answer := self.service.api.request(method, path, headers=headers, **request)
                ).status_code != 503:
                    return answer
            time.sleep(POLL_SECONDS)
            return None

        return eventually(answered, f"an answer to {method} {path}").raise_for_status().json()

    def see_through(self, path: str) -> None:
        def has_finished() -> bool:
            time.sleep(POLL_SECONDS)
            return self.ask("GET", path)["status"] in FINISHED

        eventually(has_finished, f"{path} to finish")

    def count(self, path: str, **query: str) -> int:
        items = self.service.get(path, limit=1000, **query)["items"]
        assert {item["owner"] for item in items} == {self.user}
        return len(items)


class Sweeps(Workload):
    spec = sturdy_spec(1000, name="sweep", seeds=list(range(SEEDS)))

    def work(self) -> int:
        experiment_id = self.ask("POST", "/experiments", json=self.spec)["id"]
        self.see_through(f"/experiments/{experiment_id}")
        return experiment_id

    def outcome(self, piece: int) -> Any:
        runs = self.service.get(f"/experiments/{piece}")["runs"]
        if any(run["status"] != "succeeded" for run in runs):
            return None
        return [
            (fingerprint(self.service, run["id"]), self.service.run_log(run["id"]).count("Succeeded after"))
            for run in runs
        ]

    def stored(self) -> int:
        return self.count("/experiments", search=self.spec["name"])


class Tunings(Sweeps):
    spec = sturdy_spec(
        400, name="tuning", trials=6, tune={"training.optimizer.lr": {"low": 1e-4, "high": 0.3, "log": True}}
    )

    def outcome(self, piece: int) -> Any:
        (point,) = self.service.get(f"/experiments/{piece}/summary")["items"]
        trials = [trial | {"run_id": None} for trial in point["trials"]]
        return (runs := super().outcome(piece)) and (runs, trials)


class Nodes(Sweeps):
    spec = sturdy_spec(300, name="nodes", resources={"nodes": 2})


class Scripts(Sweeps):
    """Each run counts in its output folder, and goes on from wherever that was last stored."""

    SOURCE = """
import os, pathlib, time
count = pathlib.Path(os.environ["NORMLAB_OUTPUT_DIR"], "count")
while len(counted := count.read_text().split() if count.exists() else []) < 30:
    count.with_name("next").write_text(" ".join([*counted, str(len(counted))]))
    count.with_name("next").replace(count)
    time.sleep(0.1)
"""

    def __init__(self, service: LiveService, folder: Path) -> None:
        super().__init__(service, folder)
        with tempfile.TemporaryDirectory() as code, normlab.Client(service.url, self.token) as client:
            Path(code, "count.py").write_text(self.SOURCE)
            script = {"command": "python count.py", "code": client.upload_code(code)}
        self.spec = {"name": "script", "script": script, "seeds": [0, 1]}

    def outcome(self, piece: int) -> Any:
        runs = self.service.get(f"/experiments/{piece}")["runs"]
        if any(run["status"] != "succeeded" for run in runs):
            return None
        return [
            (
                self.service.get(f"/runs/{run['id']}/outputs"),
                self.service.run_log(run["id"]).count("Succeeded"),
            )
            for run in runs
        ]


class Predictions(Workload):
    def __init__(self, service: LiveService, folder: Path) -> None:
        super().__init__(service, folder)
        table = {"file": price_table().encode()}
        options = {"name": "prices", "label": "price", "task": "regression"}
        service.api.post("/datasets", data=options, files=table).raise_for_status()
        self.path = f"/runs/{service.train(tiny_spec(dataset='prices'))['id']}/predictions"
        self.data = price_table(20_000).encode()

    def work(self) -> int:
        prediction_id = self.ask("POST", self.path, content=self.data)["id"]
        self.see_through(f"/predictions/{prediction_id}")
        time.sleep(1)
        return prediction_id

    def outcome(self, piece: int) -> Any:
        result = self.service.api.get(f"/predictions/{piece}/result")
        return hashlib.sha256(result.content).hexdigest() if result.is_success else None

    def stored(self) -> int:
        return self.count(self.path)


class TrackedRuns(Workload):
    def work(self) -> str:
        loop, tag = Loop(), uuid.uuid4().hex  # It seeds PyTorch, which no other workload uses here.
        options = {"url": self.service.url, "token": self.token, "spool_dir": self.folder}
        with normlab.track(loop.model, "tracked", tags=tag, total_steps=100, **options) as run:
            for _ in range(10):
                loop.train(run, 10)
                run.save()
                time.sleep(0.5)
        return tag

    def finish(self) -> None:
        """A run that ended during an outage has left the rest in its spool."""
        command = [NORMLAB, "sync", self.folder, "--url", self.service.url]
        subprocess.run(
            command, env=os.environ | {"NORMLAB_TOKEN": self.token}, check=True, capture_output=True
        )

    def outcome(self, piece: str) -> Any:
        runs = self.service.get("/runs", tag=piece, status="succeeded")["items"]
        if not runs:
            return None
        run_id = runs[0]["id"]
        weights = safetensors.torch.load(self.service.download(run_id, "model.safetensors", "last"))
        return (
            self.service.get(f"/runs/{run_id}/metrics"),
            self.service.get(f"/runs/{run_id}/statistics/body.1"),
            {name: torch.flatten(tensor).tolist() for name, tensor in weights.items()},
        )

    def stored(self) -> int:
        (experiment,) = self.service.get("/experiments", search="tracked")["items"]
        assert experiment["owner"] == self.user
        return sum(experiment["run_counts"].values())
