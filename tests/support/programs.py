"""Programs that tests need and pip cannot install."""

import os
import shutil
import socket

import pytest


def find_program(name, *, package, folders=()):
    """Its path. Without it the test is skipped, or in CI failed."""
    if path := shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]])):
        return path
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return stop(f"{name} is missing: install the package `{package}`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
