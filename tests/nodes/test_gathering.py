"""Which worker waits for which run, on both databases."""

import pytest

from normlab.service import experiments
from normlab.service.describe import describe_run
from normlab.service.queue import claims, leases, nodes
from normlab.service.store import workers
from normlab.service.store.columns import now
from normlab.service.store.tables import Run, Seat
from tests.support.specs import tiny_spec
from tests.support.stores import PLENTY
from tests.support.stores import store as store

QUEUES = claims.cpu_runs(2, 0, PLENTY), claims.gpu_runs(2, 0, PLENTY)


@pytest.fixture
def session(store):
    def opened(**groups):
        with store.database.writing() as session:
            for name, group in groups.items():
                facts = {"cores": 2, "gpus": 0, "memory_bytes": PLENTY, "devices": [], "seconds": 600}
                workers.announce(session, name, node_group=group, **facts)
        return store.database.writing()

    return opened


@pytest.fixture(autouse=True)
def _patient_seats(monkeypatch):
    monkeypatch.setattr(nodes, "WAITING_SECONDS", 600)


def submit(store, *sizes, **fields):
    for size in sizes:
        experiments.submit(store, tiny_spec(resources={"nodes": size}, **fields))


def wanted(session, name):
    team = nodes.next_team(session, name, QUEUES)
    return team and team.run.id


def sit(session, name, run_id):
    team = nodes.team_of(session, session.get(Run, run_id), workers.list_workers(session))
    assert nodes.take_seat(session, team, Seat(worker=name, address="", store_port=0, probe_port=0))
    nodes.start_if_gathered(session, team, 600)
    return team.run


def test_it_takes_all_of_its_workers_or_none_and_is_lost_with_any(store, session):
    submit(store, 2)
    with session(a="v", b="v") as opened:
        assert claims.claim(opened, QUEUES[0], 2, PLENTY, "a", 600) is None
        assert (run := sit(opened, "a", 1)).status == "queued"
        assert describe_run(opened, run).waiting_for.endswith("free at once: 1 so far.")
        assert (sit(opened, "b", 1).status, run.attempt, run.worker) == ("running", 1, "a")
        assert not leases.idle_workers(opened)
        assert not leases.revoke(opened, leases.is_expired)

        opened.get(Seat, (1, 1, "b")).lease_expires_at = now(-1)
        assert leases.revoke(opened, leases.is_expired) == [run]
        sit(opened, "a", 1)
        assert sit(opened, "b", 1).status == "queued"  # The first attempt may still be running on `a`.


def test_workers_of_unlike_versions_are_never_joined_and_such_a_run_holds_nobody_up(store, session):
    submit(store, 2, 1)
    with session(a="0.3", b="0.4", c=None) as opened:
        assert [wanted(opened, name) for name in "abc"] == [None] * 3
        reason = describe_run(opened, opened.get(Run, 1)).waiting_for
        assert "1 can be joined; 1 worker has no NORMLAB_NODE_ADDRESS; workers of 0.3 and of 0.4" in reason
        assert claims.claim(opened, QUEUES[0], 2, PLENTY, "a", 600).id == 2


def test_it_waits_its_turn_and_then_no_small_run_overtakes_it(store, session):
    submit(store, 1, 2)
    with session(a="v", b="v") as opened:
        assert wanted(opened, "a") is None
        claims.claim(opened, QUEUES[0], 2, PLENTY, "b", 600)
        sit(opened, "a", wanted(opened, "a"))
    submit(store, 1, priority=9)
    with session() as opened:
        assert wanted(opened, "b") == 2


def test_of_two_runs_that_gather_the_older_gets_the_workers(store, session):
    submit(store, 2, 2)
    with session(a="v", b="v") as opened:
        sit(opened, "a", 2)
        assert wanted(opened, "b") == 2
        sit(opened, "b", 1)
        assert [wanted(opened, name) for name in "ab"] == [1, 1]
