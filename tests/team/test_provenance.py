import socket
import subprocess
import sys
from types import SimpleNamespace

from normlab.client.provenance import describe_provenance
from normlab.client.redaction import Redactor
from tests.support.programs import find_program
from tests.support.tracked import Reporter


def test_a_tracked_run_says_where_it_came_from_without_its_secrets(api, tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        command = [find_program("git", package="git"), *identity, *words]
        return subprocess.run(command, cwd=script.parent, check=True, capture_output=True, text=True).stdout

    (script := tmp_path / "code" / "train.py").parent.mkdir()
    script.write_text("one")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(script)))
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--api-key", "abc", "--password=xyz", "a b"])
    assert describe_provenance(Redactor()).git_commit is None
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(*words)
    assert describe_provenance(Redactor()).git_dirty is False
    script.write_text("two")

    started = {"kind": "started", "device": "cpu", "provenance": describe_provenance(Redactor()).model_dump()}

    assert Reporter(api).send(started).run()["provenance"] == {
        "host": socket.gethostname(),
        "command": "python train.py --api-key '[hidden]' '--password=[hidden]' 'a b'",
        "git_commit": git("rev-parse", "HEAD").strip(),
        "git_dirty": True,
    }
