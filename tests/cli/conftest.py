from types import SimpleNamespace

import pytest

from normlab import Client
from normlab.cli import main
from tests.support.live import LiveService
from tests.support.specs import tiny_spec


@pytest.fixture
def normlab(capsys, monkeypatch, tmp_path):
    """Runs a command in this process and in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert (ending.value.code or 0) == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def client(service, monkeypatch):
    """Of the shared service, which the commands then talk to as well."""
    monkeypatch.setenv("NORMLAB_URL", service.url)
    with Client() as connected:
        yield connected


@pytest.fixture(scope="session")
def trained(service):
    """The id of a run that succeeded."""
    return service.train(tiny_spec(100))["id"]


@pytest.fixture(scope="package")
def guarded_service(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("guarded"), workers=0, token="a-long-secret") as live:
        yield live


@pytest.fixture
def idle(guarded_service, monkeypatch):
    """A client of a service with a token and no worker, where runs stay queued."""
    monkeypatch.setenv("NORMLAB_URL", guarded_service.url)
    monkeypatch.setenv("NORMLAB_TOKEN", "a-long-secret")
    with Client() as connected:
        yield connected
