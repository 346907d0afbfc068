"""The service's settings. Each is read from the environment as NORMLAB_<NAME>."""

import os
import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from normlab.limits import Limits

DeviceChoice = Literal["auto", "cpu", "cuda"]

# A token can only be guessed through the service, one request at a time.
SHORTEST_TOKEN = 12

_SECRET_NAME = re.compile(
    r"^(NORMLAB_\w+_URL$|AWS_|FSSPEC_|PG|POSTGRES_|REDIS|CELERY_)"
    r"|PASSW(OR)?D|SECRET|CREDENTIAL|(TOKEN|KEY)(_|$)",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/@]*:[^/@]*@")


class Settings(BaseSettings, Limits):
    model_config = SettingsConfigDict(env_prefix="NORMLAB_", env_ignore_empty=True, hide_input_in_errors=True)

    data_dir: Path = Path("normlab-data")
    """Scratch space and caches, and whatever of the database, broker and files has no URL of its own."""
    database_url: SecretStr | None = None
    """A PostgreSQL database, as `postgresql://user:password@host/name`. Unset: SQLite in the data folder."""
    broker_url: SecretStr | None = None
    """Redis, as `redis://:password@host:6379/0`, or `rediss://` for TLS. Unset: SQLite in the data folder."""
    storage_url: str | None = None
    """Where datasets and checkpoints go: a folder, or `s3://bucket/prefix`. Unset: the data folder."""
    token: SecretStr | None = None
    """The administrator's token, of 12 characters or more. Required to listen beyond loopback."""
    proxy_user_header: str | None = None
    """The header in which [your company's login](team.md#your-companys-login) names the user."""
    proxy_addresses: str | None = None
    """The addresses or networks from which that header is believed, with commas between them."""
    proxy_secret: SecretStr | None = None
    """What that proxy must send in `X-Proxy-Secret`. Required if one of its addresses is loopback."""
    proxy_role: Literal["none", "viewer", "member"] = "viewer"
    """The role of a newcomer whom that proxy names. With `none`, only those with an account get in."""
    lease_seconds: float = Field(default=30, ge=1, le=86_400)
    """How long a worker may stay silent before its runs go to another."""
    worker_cores: PositiveInt | None = None
    """The CPU cores that a worker shares among its runs. Unset: all that its affinity and CPU quota allow."""
    worker_memory_bytes: PositiveInt | None = None
    """The memory that a worker shares among its jobs. Unset: 85% of its machine's or container's."""
    worker_max_cpu_runs: PositiveInt = 8
    """The most runs, or stacks of runs, that a worker trains at once on the CPU. Each takes a process."""
    worker_backend: Literal["auto", "reference"] = "auto"
    """`reference` makes a worker train on PyTorch's operators, and never run normlab's kernels."""
    node_address: str | None = None
    """The IPv4 address or interface on which a worker [meets its peers](nodes.md). Unset: it joins none."""
    run_code: bool = False
    """Whether a worker runs [users' own scripts](scripts.md)."""
    script_dir: Path | None = None
    """Where a worker runs scripts and keeps their environments. Unset: `/var/tmp/normlab-UID`."""
    max_output_bytes: PositiveInt = 20_000_000_000
    """What is kept of one script's output folder."""
    cache_bytes: PositiveInt = 20_000_000_000
    """The datasets and models from S3 that a machine keeps on its disk. Those in use always stay."""
    prediction_hours: float = Field(default=24, gt=0, le=87_600)
    """How long a prediction and its result are kept once it has finished."""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """How much the API and the workers write to standard error."""

    @field_validator("data_dir")
    @classmethod
    def _make_absolute(cls, folder: Path) -> Path:
        return folder.expanduser().absolute()

    @field_validator("database_url", "broker_url")
    @classmethod
    def _keep_the_password_in_its_place(cls, url: SecretStr | None) -> SecretStr | None:
        """Otherwise a part of it is taken for the host or the port, which error messages print."""
        if url is not None and re.search(r"://[^@/]+[/?#][^@]*@|@.*@", url.get_secret_value()):
            raise ValueError("percent-encode any @ / ? or # in the password, as %40 %2F %3F and %23")
        return url

    @field_validator("token", "proxy_secret")
    @classmethod
    def _require_a_long_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        stripped = token.get_secret_value().strip()
        if len(stripped) < SHORTEST_TOKEN:
            raise ValueError(f"use {SHORTEST_TOKEN} characters or more; `openssl rand -hex 24` makes a token")
        return SecretStr(stripped)

    @field_validator("proxy_addresses")
    @classmethod
    def _require_networks(cls, addresses: str | None) -> str | None:
        _networks(addresses)
        return addresses

    @property
    def proxy_networks(self) -> list[IPv4Network | IPv6Network]:
        return _networks(self.proxy_addresses)

    @property
    def scratch_dir(self) -> Path:
        return self.data_dir / "scratch"

    def as_environment(self) -> dict[str, str]:
        """The variables that give a child process these same settings."""
        return {
            f"NORMLAB_{name.upper()}": value.get_secret_value()
            if isinstance(value, SecretStr)
            else str(value)
            for name, value in self
            if value is not None
        }


def _networks(addresses: str | None) -> list[IPv4Network | IPv6Network]:
    return [ip_network(each.strip()) for each in addresses.split(",")] if addresses else []


def environment_without_secrets() -> dict[str, str]:
    """For a process that reads users' files or runs their jobs. The rest is kept for its libraries."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (_SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value))
    }
