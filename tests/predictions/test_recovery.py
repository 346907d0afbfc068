"""Whatever is killed in the middle of a prediction, its result has every row once."""

import pytest

from normlab import Client
from tests.predictions.conftest import train_on_table
from tests.support.live import LiveService, kill
from tests.support.tables import loan_table
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

THOUSANDS = 150


@pytest.fixture(scope="module")
def own_service(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("killed"), lease_seconds=8) as live, Client(live.url) as client:
        yield live, client, train_on_table(client, tmp_path_factory.mktemp("loans"), "default").run.id


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each row's id is its number."""
    header, *rows = loan_table(1000, 3).splitlines()
    numbered = (f"{number},{row.partition(',')[2]}" for number, row in enumerate(rows * THOUSANDS))
    path = tmp_path_factory.mktemp("data") / "new.csv"
    path.write_text("\n".join([header, *numbered]), encoding="utf-8")
    return path


def restart(service):
    service.kill()
    service.start()


def start_until_midway(client, run_id, data):
    started = client.start_prediction(run_id, data)
    eventually(lambda: client.prediction(started.id).rows_done, "the first rows")
    return started.id


@pytest.mark.parametrize(
    "disturb",
    [
        pytest.param(lambda service: kill(service.family("normlab_workers.process")), id="process killed"),
        pytest.param(restart, id="worker and service killed"),
    ],
)
def test_a_disturbed_prediction_has_every_row_once(own_service, data, tmp_path, disturb):
    service, client, run_id = own_service
    prediction_id = start_until_midway(client, run_id, data)
    disturb(service)

    assert client.wait_for_prediction(prediction_id).attempt == 2
    client.download_prediction(prediction_id, tmp_path / "out.csv")
    ids = [line.partition(",")[0] for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert ids == ["id", *map(str, range(1000 * THOUSANDS))]

    stored = service.data_dir / "files" / "predictions"
    eventually(lambda: [path.name for path in stored.glob("*/*/*")] == ["predictions.csv"], "the input to go")
    client.delete_prediction(prediction_id)
    assert list(stored.iterdir()) == []


def test_a_running_prediction_can_be_cancelled(own_service, data):
    _, client, run_id = own_service
    client.cancel_prediction(prediction_id := start_until_midway(client, run_id, data))
    assert client.wait_for_prediction(prediction_id).status == "cancelled"
