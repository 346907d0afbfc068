"""Fixtures for every suite. They import late: tests/kernels also runs where the service is not installed."""

import pytest


@pytest.fixture(scope="session")
def postgres():
    from tests.support.servers import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def migrated_data_dir(tmp_path_factory):
    from normlab.settings import Settings
    from normlab.web.serve import migrate

    folder = tmp_path_factory.mktemp("migrated")
    migrate(Settings(data_dir=folder))
    return folder


@pytest.fixture
def settings(migrated_data_dir, tmp_path):
    """Those of a fresh embedded service that holds `digits` and nothing else."""
    import shutil

    from normlab.settings import Settings

    return Settings(data_dir=shutil.copytree(migrated_data_dir, tmp_path / "data"))


@pytest.fixture
def api(settings):
    """An HTTP client of the API in this process, rooted at /api/v1. No worker runs."""
    from tests.support.in_process import api_client

    with api_client(settings) as client:
        yield client


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A real `normlab serve` with one worker, shared by all tests: leave no run training."""
    from tests.support.live import LiveService

    with LiveService(tmp_path_factory.mktemp("service")) as live:
        yield live


@pytest.fixture(autouse=True, scope="session")
def _without_the_developers_own_settings():
    import os

    from_outside = [name for name in os.environ if name.startswith("NORMLAB_") and "CACHE" not in name]
    with pytest.MonkeyPatch.context() as patch:
        for name in from_outside:
            patch.delenv(name)
        yield
