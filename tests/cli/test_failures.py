"""What goes wrong around a command is one line, never a traceback."""

import io
import socket
import subprocess
import sys

import pytest

from tests.support.programs import free_port


def one_line(printed):
    (line,) = printed.err.splitlines()
    return line


def test_an_unreachable_server(normlab):
    address = f"127.0.0.1:{free_port()}"

    line = one_line(normlab("runs", "--url", f"user:secret@{address}", status=1))

    assert f"Cannot reach normlab at http://{address}" in line
    assert "secret" not in line


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "127.0.0.1:99999"])
def test_an_address_that_is_none(normlab, url):
    assert "check NORMLAB_URL" in one_line(normlab("runs", "--url", url, status=1))


@pytest.mark.parametrize("token", ["", "wrong", "größe"])
def test_a_wrong_token(normlab, idle, monkeypatch, token):
    monkeypatch.setenv("NORMLAB_TOKEN", token)

    assert "NORMLAB_TOKEN" in one_line(normlab("runs", status=1))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["submit", "absent.yaml"], "absent.yaml: No such file or directory"),
        (["validate", "."], "Is a directory"),
        (["rerun", 1, "--set", "training.epochs"], "PATH=VALUE"),
        (["rerun", 1, "--set", "seeds=[1"], "not a YAML value"),
        (["logs", 10**9], "1000000000"),
        (["runs", "--status", "done"], "succeeded"),
    ],
)
def test_a_wrong_argument(normlab, idle, arguments, words):
    assert words in one_line(normlab(*arguments, status=1))


def test_a_taken_port(normlab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

        assert f"port {port}" in one_line(normlab("serve", "--port", port, status=1))


def test_a_bad_setting(normlab, monkeypatch):
    monkeypatch.setenv("NORMLAB_LEASE_SECONDS", "soon")

    assert "NORMLAB_LEASE_SECONDS" in one_line(normlab("migrate", status=1))


def test_a_terminal_that_is_not_utf_8(normlab, idle, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)

    normlab("datasets", "list")

    assert rb"1\xd78\xd78" in terminal.buffer.getvalue()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-c", "from normlab.cli import main; main(['--help'])"]

    ran = subprocess.run(command, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in ran.stderr.splitlines()}
    assert "submit" in ran.stdout
    assert "typer" in imported
    assert not imported & {"pydantic", "httpx", "rich", "numpy", "sqlalchemy", "fastapi", "yaml", "torch"}
