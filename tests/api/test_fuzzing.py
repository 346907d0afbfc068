"""Schemathesis against a real server, on both databases."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.live import LiveService
from tests.support.specs import tiny_spec

pytestmark = pytest.mark.slow

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_no_request_gets_a_server_error_or_an_undocumented_answer(request, tmp_path, database):
    settings = {"token": "a-token-to-fuzz"}
    if database == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres").create_database()

    with LiveService(tmp_path, workers=0, **settings) as service:
        service.submit(tiny_spec(seeds=list(range(10))))
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json"]
        command += ["--header", "Authorization: Bearer a-token-to-fuzz", "--checks", CHECKS, "--seed", "0"]
        command += ["--phases", "examples,fuzzing", "--max-examples", "40", "--suppress-health-check", "all"]
        command += ["--exclude-path-regex", "/events$", "--request-timeout", "120"]  # A stream has no end.
        fuzzing = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert fuzzing.returncode == 0, fuzzing.stdout + service.log()[-4000:]
    assert "Traceback" not in service.log()
