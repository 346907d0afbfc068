"""docker-compose.yml as Compose reads it, and its services moved to loopback."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support.programs import find_program
from tests.support.servers import Postgres, Redis

ROOT = Path(__file__).parents[2]
SECRETS = {
    "NORMLAB_TOKEN": "a-long-secret",
    "POSTGRES_PASSWORD": Postgres.password,
    "REDIS_PASSWORD": Redis.password,
}


def compose_config(variables):
    # An empty file stands in for .env, which may hold a developer's own secrets.
    options = ["--env-file", Path(__file__).with_name("__init__.py"), "--profile", "gpu"]
    options += ["--profile", "scripts", "config"]
    return subprocess.run(
        [*_compose(), *options],
        cwd=ROOT,
        env={"PATH": os.defpath} | variables,
        capture_output=True,
        text=True,
    )


def read_services():
    config = compose_config(SECRETS)
    assert config.returncode == 0, config.stderr
    return yaml.safe_load(config.stdout)["services"]


def _compose():
    docker = shutil.which("docker")
    if docker and subprocess.run([docker, "compose", "version"], capture_output=True).returncode == 0:
        return [docker, "compose"]
    return [find_program("docker-compose", package="docker-compose")]


@dataclass
class LocalService:
    arguments: list[str]
    environment: dict[str, str]
    health_check: list[str]


def on_loopback(service, database_url, redis, port, files="/files"):
    here = {
        "postgres:5432/normlab": database_url.partition("@")[2],
        "redis:6379": f"127.0.0.1:{redis.port}",
        "/files": str(files),
        "0.0.0.0": "127.0.0.1",
        "8000": str(port),
    }

    def moved(text):
        return re.sub("|".join(map(re.escape, here)), lambda match: here[match[0]], text)

    return LocalService(
        arguments=[moved(argument) for argument in service["command"]],
        environment={name: moved(value) for name, value in service["environment"].items() if value},
        health_check=[moved(word) for word in service.get("healthcheck", {}).get("test", [])[1:]],
    )
