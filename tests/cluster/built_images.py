"""`make test-images`: builds both images, and uses them as docs/deploying.md says.

Each container gets its command, settings and health check from docker-compose.yml. PostgreSQL and Redis
are the host's own, on loopback. The name of this file keeps it out of the other suites.
"""

import gzip
import os
import re
import shlex
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import psycopg
import pytest
from safetensors.numpy import load_file

from benchmarks.fashion_mnist import DEBIAN_FOLDER, upload
from normlab import Client
from tests.cluster.compose import ROOT, SECRETS, on_loopback, read_services
from tests.cluster.engines import container_engine
from tests.support.programs import free_port
from tests.support.servers import Postgres, Redis
from tests.support.specs import tiny_spec
from tests.support.waiting import PATIENCE_SECONDS, eventually

SWEEP = {
    "dataset": "fashion-mnist",
    "network": {"preset": "mlp"},
    "training": {"steps": 500, "batch_size": 64},
    "seeds": [0, 1],
    "sweep": {"network.norm": ["batch_norm", "online_batch_norm"]},
}
# Plain PyTorch: it reads a model.pt2 and then images, and prints a class for each.
PREDICT = """
import io, sys, torch
model = torch.export.load(io.BytesIO(sys.stdin.buffer.read(int(sys.argv[1])))).module()
images = torch.frombuffer(bytearray(sys.stdin.buffer.read()), dtype=torch.uint8).view(-1, 1, 28, 28)
print(*model(images.float()).argmax(1).tolist())
assert not any(name.startswith("normlab") for name in sys.modules)
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    overrides = dict(pair.split("=", 1) for pair in shlex.split(os.environ.get("BUILD_ARGS", "")))
    services = read_services()
    with container_engine(tmp_path_factory.mktemp("volumes")) as engine:
        for build in (services["api"]["build"], services["worker"]["build"]):
            engine.build(build["target"], build.get("args", {}) | overrides)
        yield engine


class Deployment:
    """An empty database and an empty volume, as on a new machine."""

    def __init__(self, engine, stack, folder):
        self._engine, self._folder = engine, folder
        self._postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())
        with psycopg.connect(self._postgres.url(), autocommit=True) as connection:
            connection.execute("CREATE DATABASE normlab")
        self._volume, port = engine.new_volume(), free_port()
        services, database_url = read_services(), self._postgres.url("normlab")
        self._targets = {name: services[name]["build"]["target"] for name in ("migrate", "api", "worker")}
        self._services = {
            name: on_loopback(services[name], database_url, redis, port) for name in self._targets
        }
        self.client = stack.enter_context(Client(f"http://127.0.0.1:{port}", SECRETS["NORMLAB_TOKEN"]))

    def run(self, name, program=None, user=None, check=True, input=b""):
        """A container of this service, to its end."""
        command = self._command(name, program, user)
        ended = subprocess.run(command, input=input, capture_output=True, timeout=PATIENCE_SECONDS)
        assert not (check and ended.returncode), ended.stderr.decode()
        return ended

    @contextmanager
    def up(self):
        self.run("migrate")
        with self._started("api"), self._started("worker"):
            yield self.client

    def follow_the_manual(self, containing):
        """The commands of one of its blocks that move data, which are those that name a file."""
        blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)
        (block,) = (block for block in blocks if containing in block)
        commands = re.findall(r"^docker compose (.*) ([<>]) (\S+)$", block, re.MULTILINE)
        assert len(commands) == 2
        for words, direction, name in commands:
            file = self._folder / name
            given = file.read_bytes() if direction == "<" else b""
            match shlex.split(words):
                case ["exec", "-T", "postgres", program, *options]:
                    where = ["--host=127.0.0.1", f"--port={self._postgres.port}"]
                    output = subprocess.check_output(
                        [self._postgres.programs / program, *where, *options], input=given
                    )
                case ["run", "--rm", "--no-deps", "-T", "--entrypoint", program, service, *options]:
                    output = self.run(service, [program, *options], input=given).stdout
                case _:
                    pytest.fail(f"This test cannot follow `docker compose {words}`.")
            if direction == ">":
                file.write_bytes(output)

    def _command(self, name, program=None, user=None):
        service = self._services[name]
        program = program or [None, *service.arguments]
        return self._engine.command(self._targets[name], program, service.environment, self._volume, user)

    @contextmanager
    def _started(self, name):
        def is_healthy():
            assert process.poll() is None, log.read_text()
            return self.run(name, self._services[name].health_check, check=False).returncode == 0

        log = self._folder / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                self._command(name), stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            eventually(is_healthy, log.read_text)
            yield
        finally:
            if process.poll() is None:
                self._engine.terminate(process)
            process.wait(PATIENCE_SECONDS)
        assert process.returncode == 0, log.read_text()


@pytest.fixture
def deploy(engine, tmp_path):
    with ExitStack() as stack:
        yield lambda: Deployment(engine, stack, tmp_path)


def train(client, spec):
    runs = client.wait(client.submit(spec).id, timeout=5 * PATIENCE_SECONDS).runs
    assert {(run.status, run.backend) for run in runs} == {("succeeded", "cpu")}, client.logs(runs[0].id)
    return runs


def test_the_worker_has_all_that_it_needs_and_the_api_has_no_pytorch(deploy):
    deployment = deploy()
    deployment.run("worker", ["pip", "check"])
    doctor = deployment.run("worker", [None, "doctor"]).stdout.decode()
    print(doctor)
    assert "threading layer omp" in doctor
    assert deployment.run("api", ["pip", "show", "torch"], check=False).returncode == 1


def test_a_sweep_on_fashion_mnist_ends_in_a_model_that_scores_what_it_claims(deploy, tmp_path):
    assert DEBIAN_FOLDER.is_dir(), "Install the package `dataset-fashion-mnist`."
    deployment = deploy()
    with deployment.up() as client:
        upload(client, DEBIAN_FOLDER)
        runs = train(client, SWEEP)
        summary = client.summary(runs[0].experiment_id)
        winner = client.run(summary.items[summary.ranking[0]].run_ids[0])
        (model,) = client.download(winner.id, tmp_path, files=["model.pt2"])
    images, labels = (
        gzip.decompress((DEBIAN_FOLDER / f"t10k-{name}-ubyte.gz").read_bytes())[header:]
        for name, header in [("images-idx3", 16), ("labels-idx1", 8)]
    )

    program = ["python", "-c", PREDICT, str(model.stat().st_size)]
    predicted = deployment.run("worker", program, input=model.read_bytes() + images).stdout.split()

    accuracy = np.mean(np.array(predicted, int) == np.frombuffer(labels, np.uint8))
    print(f"{summary.verdict}\nThe downloaded model scores {accuracy:.2%} on the test images.")
    assert len(runs) == 4
    assert accuracy > 0.8
    assert accuracy == pytest.approx(winner.results.test_accuracy, abs=2 / len(labels))


def test_a_backup_is_restored_on_another_machine(deploy, tmp_path):
    def weights(client, run):
        (file,) = client.download(run.id, tmp_path, files=["model.safetensors"])
        return {name: array.tobytes() for name, array in load_file(file).items()}

    old, new = deploy(), deploy()
    with old.up() as client:
        (run,) = train(client, tiny_spec())
        expected = weights(client, run)
    old.follow_the_manual("pg_dump")

    new.follow_the_manual("pg_restore")

    with new.up() as client:
        assert weights(client, run) == expected
        (again,) = train(client, tiny_spec())
        assert weights(client, again) == expected
        client.delete_run(run.id)
        client.empty_trash()

    # As `docker compose cp` would have left the files.
    new.run("api", ["chown", "-R", "root", "/files/runs", "/files/datasets"], user="root")
    refusal = new.run("worker", check=False)
    assert refusal.returncode == 1
    assert "chown -R 1000 /files" in refusal.stderr.decode()
