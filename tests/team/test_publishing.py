import csv

import numpy as np
import onnxruntime
import pytest
import torch

import normlab
from normlab.errors import Invalid
from normlab.records import PredictionError
from normlab.service.queue import claims, prediction_transitions
from normlab.settings import Settings
from tests.cli.conftest import normlab as command
from tests.support.in_process import api_client
from tests.support.specs import tiny_spec
from tests.support.stores import claim
from tests.support.tables import loan_table
from tests.team.conftest import finish_next

__all__ = ["command"]


def nearly(rows):
    return [pytest.approx(row, abs=1e-5) for row in rows]


def test_versions_going_back_and_withdrawing(team_on_each):
    team = team_on_each
    for weights in (b"one", b"two", b"three"):
        team.alice.submit()
        team.alice(
            "POST /published", 201, json={"name": "churn", "run_id": finish_next(team.service, weights)}
        )

    def weights_of(label):
        return team.vera(f"GET /published/{label}/files/model.safetensors")

    assert [weights_of(label) for label in ("churn", "churn@1")] == ["three", "one"]
    assert team.alice("POST /published/churn/rollback")["version"] == 2
    assert weights_of("churn") == "two"
    team.alice("POST /published/churn@1/rollback")
    team.alice("POST /published/churn/rollback", 409)
    team.alice("DELETE /published/churn@1", 409)
    assert team.vera("GET /runs/3")["published_as"] == ["churn@3"]
    for path in ("/runs/3", "/experiments/3"):
        assert "normlab unpublish churn@3" in team.admin(f"DELETE {path}", 409)["detail"]

    team.alice("DELETE /published/churn@3")
    team.alice("DELETE /runs/3")
    assert "versions are 1, 2" in team.vera("GET /published/churn@3", 404)["detail"]
    again = team.ada("POST /published", json={"name": "churn", "run_id": 2})
    assert (again["version"], again["owner"]) == (4, "alice")
    assert [each["subject"] for each in team.ada("GET /audit?user=ada")["items"]] == ["churn@4"]
    team.alice("DELETE /published/churn")
    assert team.vera("GET /published")["items"] == []


def test_what_cannot_be_published(team):
    team.alice.submit()
    team.bob.submit()
    team.alice("POST /published", 409, json={"name": "churn", "run_id": 1})
    hers, his = finish_next(team.service), finish_next(team.service)
    for name in ("12", "a@1", "a b", ""):
        team.alice("POST /published", 422, json={"name": name, "run_id": hers})
    team.alice("POST /published", 404, json={"name": "churn", "run_id": hers, "ref": "adapted"})
    team.alice("POST /published", json={"name": "churn", "run_id": hers})
    team.bob("POST /published", 403, json={"name": "churn", "run_id": his})


def test_a_failed_export_says_why_once_and_is_then_tried_anew(team_on_each):
    team, path = team_on_each, "POST /runs/1/checkpoints/best/onnx"
    team.alice.submit()
    finish_next(team.service)
    assert [team.bob(path)["status"] for _ in range(2)] == ["queued"] * 2
    lease = claim(team.service, claims.EXPORTS)
    assert claim(team.service, claims.EXPORTS) is None
    with team.service.database.writing() as session:
        prediction_transitions.fail(lease.hold(session), PredictionError(code="internal", message="No luck."))
    assert "No luck." in team.bob(path, 409)["detail"]
    assert team.bob(path)["status"] == "queued"


def test_predicting_and_downloading_by_name(service, command, tmp_path, monkeypatch):
    monkeypatch.setenv("NORMLAB_URL", service.url)
    (table := tmp_path / "loans.csv").write_text(loan_table(300, 0, "default"), encoding="utf-8")
    with normlab.Client() as client:
        client.add_dataset(table, "published-loans", label="default", ignore=["id"])
        run_id = service.train(tiny_spec(dataset="published-loans"))["id"]
        assert "loans now means loans@1" in command("publish", run_id, "loans").out

        command("download", "loans", "--onnx")

        model = normlab.load(folder := tmp_path / "loans@1")
        expected = model.predict(table)
        assert command("predict", "loans", table).out == command("predict", run_id, table).out
        direct = service.api.post("/published/loans/predict", content=table.read_bytes()).json()
        assert (direct["model"], direct["rows"]) == ("loans@1", nearly(expected))
        rows = list(csv.DictReader(table.read_text().splitlines()))[:3]
        assert list(client.predict("loans", rows)) == nearly(model.predict(rows))
        assert len(client.predictions(run_id)) == 2
        with pytest.raises(Invalid, match="column"):
            client.predict("loans", {"other": 1})

        # Where the API has no PyTorch, the same request goes through a worker.
        with api_client(Settings(data_dir=service.data_dir)) as light:
            light.app.state.direct_predictions._has_torch = False
            assert light.post("/published/loans/predict", content=table.read_bytes()).json() == direct
        client.unpublish("loans")

    x = np.zeros((3, len(model.columns)), np.float32)
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input": x})
    torch.testing.assert_close(
        torch.from_numpy(logits), model.module(torch.from_numpy(x)), atol=1e-4, rtol=1e-4
    )
