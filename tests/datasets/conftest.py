import itertools

import pytest

from normlab.cli import main
from normlab.errors import NormlabError
from tests.datasets.prepared import from_content


@pytest.fixture
def read(tmp_path):
    """Prepares a file's content, with options, in a fresh folder."""
    folders = (tmp_path / f"prepared{n}" for n in itertools.count())
    return lambda content, **options: from_content(next(folders), content, **options)


@pytest.fixture
def refusal(read, tmp_path):
    """The message that a file is refused with, once it is clear that nothing was left behind."""

    def refuse(content, **options):
        before = set(tmp_path.rglob("*"))
        with pytest.raises(NormlabError) as raised:
            read(content, **options)
        assert set(tmp_path.rglob("*")) == before
        return str(raised.value)

    return refuse


@pytest.fixture
def normlab(service, capsys):
    """Runs `normlab datasets …` against a real service, and returns what it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exited:
            main(["datasets", *map(str, arguments), "--url", service.url])
        printed = capsys.readouterr()
        assert exited.value.code == status, printed.err
        return printed.err if status else printed.out

    return run
