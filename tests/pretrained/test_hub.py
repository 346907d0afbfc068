"""Downloads from a hub that misbehaves, through the Hub's own library."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from normlab.errors import Forbidden, NotFound, Unavailable
from normlab.pretrained.hub import download
from tests.support.models import weights_file

INPUTS = {"input_size": [3, 160, 160], "mean": [0.5] * 3, "std": [0.5] * 3}
CONFIG = json.dumps({"architecture": "test_resnet", "pretrained_cfg": INPUTS}).encode()


class Hub(BaseHTTPRequestHandler):
    """Serves config.json. The server's `faults` go, one each, to the requests of a method for the weights."""

    def do_HEAD(self):
        is_config = self.path.endswith("config.json")
        content = CONFIG if is_config else weights_file("test_resnet")
        faults = [] if is_config else self.server.faults.get(self.command, [])
        fault = faults.pop() if faults else None
        status, code = fault if isinstance(fault, tuple) else (200, "")
        content = content if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{len(content)}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write({"cut": content[:100], "zeros": bytes(len(content))}.get(fault, content))

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def faults(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.faults, endpoint = {}, f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # The library waits between its tries.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.faults
        server.shutdown()


@pytest.mark.parametrize(
    ("method", "fault", "error", "words"),
    [
        ("GET", "cut", Unavailable, "without sending complete message body"),
        ("GET", "zeros", Unavailable, "arrived damaged"),
        ("HEAD", (429, ""), Unavailable, "limiting your requests"),
        ("GET", (429, ""), Unavailable, "limiting your requests"),
        ("HEAD", (503, ""), Unavailable, "answered 503"),
        ("HEAD", (403, "GatedRepo"), Forbidden, "Accept its terms"),
        ("HEAD", (404, "RepoNotFound"), NotFound, "has no model"),
        ("HEAD", (404, "EntryNotFound"), NotFound, "has no model.safetensors"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing_that_spoils_the_next_try(
    faults, method, fault, error, words
):
    faults[method] = [fault] * 50
    with pytest.raises(error, match=words):
        download("timm/mine.tag")

    faults.clear()
    assert download("timm/mine.tag")[0].read_bytes() == weights_file("test_resnet")
