"""docker-compose.yml without a Docker engine: Compose reads it, and its commands run as processes."""

import re
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from normlab.limits import setting_name
from normlab.settings import Settings
from tests.cluster.compose import ROOT, SECRETS, compose_config, on_loopback, read_services
from tests.support.live import NORMLAB, Command
from tests.support.programs import free_port
from tests.support.servers import Redis
from tests.support.specs import tiny_spec
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def services():
    return read_services()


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
    assert settings <= services["api"]["environment"].keys() | services["script-worker"]["environment"].keys()


def test_only_the_worker_of_the_scripts_profile_runs_code(services):
    running = [name for name, each in services.items() if "NORMLAB_RUN_CODE" in each.get("environment", ())]
    assert running == ["script-worker"]
    assert services["script-worker"]["profiles"] == ["scripts"]
    assert "NORMLAB_TOKEN" not in services["script-worker"]["environment"]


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
        here = postgres.create_database(), redis, port, tmp_path / "files"
        local = {name: on_loopback(services[name], *here) for name in ("migrate", "api", "worker")}

        def command(name):
            settings = {key.removeprefix("NORMLAB_"): value for key, value in local[name].environment.items()}
            return Command(
                local[name].arguments, tmp_path / f"{name}.log", data_dir=tmp_path / name, **settings
            )

        def is_healthy(name):
            _, *arguments = local[name].health_check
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
