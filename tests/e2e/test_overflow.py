"""A worker with little memory, and a run whose estimate is far too low."""

from contextlib import closing

import pytest
from sqlalchemy import update

from normlab.service.store.database import Database
from normlab.service.store.tables import Run
from normlab.settings import Settings
from tests.support.live import LiveService
from tests.support.specs import ENDLESS, tiny_spec

pytestmark = pytest.mark.slow

MEMORY_BYTES = 1_500_000_000
# Each of its activations takes 0.5 GB.
GREEDY = [{"type": "conv", "channels": 64, "padding": 84}, "tanh", "sigmoid", "global_avg_pool", "linear"]


def test_a_run_that_overflows_is_stopped_alone_and_fails_once_it_has_had_the_whole_worker(tmp_path):
    with LiveService(tmp_path, worker_cores=2, worker_memory_bytes=MEMORY_BYTES) as service:
        (neighbour,) = service.submit(tiny_spec(ENDLESS))
        service.wait_until(neighbour, lambda run: run["step"])
        (greedy,) = service.submit(tiny_spec(ENDLESS, layers=GREEDY, resources={"threads": 1}))
        assert "the most that one has is 1.5 GB" in service.get(f"/runs/{greedy}")["waiting_for"]

        database = Database.from_settings(Settings(data_dir=service.data_dir))
        with closing(database), database.writing() as session:
            session.execute(update(Run).filter_by(id=greedy).values(cpu_memory_bytes=MEMORY_BYTES // 3))
        stopped = service.wait_until(greedy, lambda run: run["interruptions"])

        assert (stopped["status"], stopped["memory_bytes"]) == ("queued", MEMORY_BYTES)
        assert "when its worker's memory ran out" in service.run_log(greedy)
        step = service.get(f"/runs/{neighbour}")["step"]
        assert service.wait_until(neighbour, lambda run: run["step"] > step)["attempt"] == 1

        service.post(f"/runs/{neighbour}/cancel")
        assert service.wait_for(greedy, "failed")["error"]["code"] == "out_of_memory"
