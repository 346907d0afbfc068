"""Fixtures for every suite. They import late: tests/kernels also runs where the service is not installed."""

import gc

import pytest


def pytest_configure():
    """Imports, Numba and tracing set off a collection every 700 objects, and find little garbage."""
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all of PyTorch's objects.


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


@pytest.fixture(scope="session")
def migrated_database(postgres, migrated_data_dir):
    """The name of a PostgreSQL database that holds what `migrated_data_dir` does, to be copied."""
    from contextlib import closing

    from normlab.service.store import schema
    from normlab.service.store.database import Database
    from normlab.service.store.tables import Dataset
    from normlab.settings import Settings

    url = postgres.create_database()
    with (
        closing(Database.from_settings(Settings(data_dir=migrated_data_dir))) as embedded,
        closing(Database.from_settings(Settings(data_dir=migrated_data_dir, database_url=url))) as database,
    ):
        schema.upgrade(database)
        with embedded.reading() as source, database.writing() as target:
            target.merge(source.get_one(Dataset, "digits"))
    return url.rpartition("/")[2]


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
        live.kill()  # An orderly stop takes seconds, and has tests of its own.


@pytest.fixture(autouse=True, scope="session")
def _without_the_developers_own_settings():
    import os

    from_outside = [name for name in os.environ if name.startswith("NORMLAB_") and "CACHE" not in name]
    with pytest.MonkeyPatch.context() as patch:
        for name in from_outside:
            patch.delenv(name)
        yield
