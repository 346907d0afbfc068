"""docker-compose.yml without a Docker engine: Compose reads it, and its commands run as processes."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from normlab.limits import setting_name
from normlab.settings import Settings
from tests.support.live import NORMLAB, Command
from tests.support.programs import find_program, free_port
from tests.support.servers import Postgres, Redis
from tests.support.specs import tiny_spec
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
SECRETS = {
    "NORMLAB_TOKEN": "a-token",
    "POSTGRES_PASSWORD": Postgres.password,
    "REDIS_PASSWORD": Redis.password,
}


def compose_config(variables):
    program = find_program("docker-compose", package="docker-compose")
    # An empty file stands in for .env, which may hold a developer's own secrets.
    command = [program, "--env-file", Path(__file__).with_name("__init__.py"), "--profile", "gpu", "config"]
    return subprocess.run(
        command, cwd=ROOT, env={"PATH": os.defpath} | variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services():
    config = compose_config(SECRETS)
    assert config.returncode == 0, config.stderr
    return yaml.safe_load(config.stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_is_built_in(missing):
    config = compose_config({name: value for name, value in SECRETS.items() if name != missing})
    assert config.returncode != 0
    assert f"set {missing} in .env" in config.stderr


def test_only_the_api_is_published_and_whatever_stays_up_is_checked(services):
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]


def test_every_setting_reaches_the_containers(services):
    settings = {setting_name(name) for name in Settings.model_fields} - {"NORMLAB_DATA_DIR"}
    assert settings <= services["api"]["environment"].keys()


def test_no_image_runs_as_root(services):
    stages = re.split(r"^FROM \S+ AS ", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    users = {stage.split()[0]: re.findall(r"^USER (\w+)", stage, re.MULTILINE) for stage in stages[1:]}
    targets = {service["build"]["target"] for service in services.values() if "build" in service}
    assert {target: users[target] for target in targets} == {"api": ["normlab"], "worker": ["normlab"]}


@pytest.mark.slow
def test_the_services_own_commands_and_settings_train_a_run(services, postgres, tmp_path):
    port = free_port()

    with ExitStack() as stack:
        redis = stack.enter_context(Redis())
        here = {
            "postgres:5432/normlab": postgres.create_database().partition("@")[2],
            "redis:6379": f"127.0.0.1:{redis.port}",
            "/files": str(tmp_path / "files"),
            "0.0.0.0": "127.0.0.1",
            "8000": str(port),
        }

        def localized(text):
            return re.sub("|".join(map(re.escape, here)), lambda match: here[match[0]], text)

        def command(name):
            variables = {key: value for key, value in services[name]["environment"].items() if value}
            settings = {key.removeprefix("NORMLAB_"): localized(value) for key, value in variables.items()}
            arguments = map(localized, services[name]["command"])
            return Command(arguments, tmp_path / f"{name}.log", data_dir=tmp_path / name, **settings)

        def is_healthy(name):
            _, _, *arguments = map(localized, services[name]["healthcheck"]["test"])
            check = subprocess.run(
                [sys.executable, *arguments], env=command(name).environment, capture_output=True
            )
            return check.returncode == 0

        migration = command("migrate")
        subprocess.run([NORMLAB, *migration.arguments], env=migration.environment, check=True)
        for name in ("api", "worker"):
            assert not is_healthy(name)
            started = stack.enter_context(command(name))
            eventually(lambda name=name: is_healthy(name), started.log)

        bearer = {"Authorization": f"Bearer {SECRETS['NORMLAB_TOKEN']}"}
        api = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", headers=bearer))
        api.post("/experiments", json=tiny_spec()).raise_for_status()
        eventually(lambda: api.get("/runs/1").json()["status"] == "succeeded", started.log)
        assert api.get("/runs/1/checkpoints/best/model.json").json()["input_shape"] == [1, 8, 8]
