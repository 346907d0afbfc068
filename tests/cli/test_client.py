import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from normlab import Client
from normlab.client.transfers import save_verified
from normlab.errors import Conflict, Invalid, NormlabError, NotFound, TooLarge, Unavailable
from normlab.spec import Spec
from tests.support.live import LiveService
from tests.support.specs import tiny_spec


def test_it_reads_what_a_run_recorded(client, trained):
    (layer,) = client.recorded_layers(trained)

    assert client.run(trained).results.val_accuracy > 0.5
    assert len(client.metrics(trained, "train/loss")["train/loss"].values) == 100
    assert client.statistics(trained, layer.layer).steps[-1] == 100
    assert client.diagnosis(trained).scores.running > 0.5
    assert len(client.confusion_matrix(trained).counts) == 10


def test_refusals_are_the_services_own_exceptions(idle):
    with pytest.raises(Invalid) as refusal:
        idle.submit(tiny_spec(layers=["linear"]))
    with pytest.raises(TooLarge):
        idle.submit(b"#" * 1_000_001)
    with pytest.raises(NotFound, match="dataset"):
        idle.dataset("..")

    assert refusal.value.faults[0].place == "network.layers.0"


def test_a_key_queues_a_spec_once(idle):
    spec = Spec.model_validate(tiny_spec())

    assert idle.submit(spec, idempotency_key="once").id == idle.submit(spec, idempotency_key="once").id


def test_a_listing_follows_its_pages(idle, monkeypatch):
    monkeypatch.setattr("normlab.client.base._PAGE_SIZE", 2)
    experiment = idle.submit(tiny_spec(seeds=list(range(5))))

    assert [run.seed for run in idle.runs(experiment=experiment.id)] == [4, 3, 2, 1, 0]
    assert [run.seed for run in idle.runs(experiment=experiment.id, order_by="id", limit=3)] == [0, 1, 2]


def test_waiting_can_time_out(idle):
    with pytest.raises(TimeoutError):
        idle.wait(idle.submit(tiny_spec()).id, timeout=0.1)


@pytest.mark.slow
def test_waiting_outlasts_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr("normlab.client.waiting.OUTAGE_SECONDS", 600)
    with LiveService(tmp_path, workers=0) as live, Client(live.url) as client:
        experiment = client.submit(tiny_spec())
        restart = threading.Thread(target=lambda: (live.start(), client.cancel_experiment(experiment.id)))

        def interrupt(_):
            if restart.ident is None:
                live.kill()
                restart.start()

        assert client.wait(experiment.id, on_update=interrupt).status == "cancelled"
        restart.join()


def test_an_upload_reports_its_progress(idle, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("id,x,y\n" + "".join(f"{row},{row % 7},{'ab'[row % 2]}\n" for row in range(40)))
    reports = []

    added = idle.add_dataset(
        table, "ab", label="y", ignore=["id"], on_progress=lambda *done: reports.append(done)
    )

    assert (added.classes, [column.name for column in added.columns]) == (["a", "b"], ["x"])
    assert reports[-1] == (table.stat().st_size,) * 2
    assert idle.dataset("ab").classes == ["a", "b"]
    idle.delete_dataset("ab")
    assert [dataset.name for dataset in idle.datasets()] == ["digits"]


def test_a_damaged_download_leaves_the_old_file(tmp_path):
    target = tmp_path / "model.pt2"
    target.write_bytes(b"old")

    with pytest.raises(Conflict, match="wrong SHA-256"):
        save_verified([b"new"], target, size=3, sha256="0" * 64, on_progress=None)

    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("model.pt2", b"old")]


@pytest.mark.parametrize(("status", "error"), [(200, NormlabError), (404, NormlabError), (502, Unavailable)])
def test_another_program_at_the_address(status, error):
    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"<html>")

    with (
        HTTPServer(("127.0.0.1", 0), Stranger) as server,
        Client(f"127.0.0.1:{server.server_port}") as client,
    ):
        threading.Thread(target=server.handle_request, daemon=True).start()

        with pytest.raises(error, match="Check the address"):
            client.runs()
