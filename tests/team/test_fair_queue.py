from concurrent.futures import ThreadPoolExecutor

import pytest

from normlab.service.queue import transitions
from normlab.service.queue.stacks import is_hoarding
from tests.queue.test_claims import drain
from tests.queue.test_stacks import CPU_RUNS, STEPS, announce, claim_stack
from tests.support.specs import tiny_spec
from tests.support.stores import change, claim, read
from tests.team.conftest import finish_next


def one_at_a_time(service):
    """The order in which a single device takes the queue."""
    order = []
    while lease := claim(service):
        order.append(change(service, lease.job.id, transitions.succeed).id)
    return order


def places(person):
    return {run["id"]: run["queue_place"] for run in person("GET /runs?status=queued")["items"]}


def test_people_take_turns_whatever_their_priorities_and_each_run_knows_its_place(team_on_each):
    team = team_on_each
    sweep = team.alice.submit(4, priority=1_000_000)
    assert change(team.service, claim(team.service).job.id, transitions.succeed).id == sweep[0]
    low, high = team.bob.submit(priority=-5)[0], team.bob.submit()[0]
    (last,), (urgent,) = team.ada.submit(priority=-1), team.admin.submit(priority=1)
    expected = [urgent, high, sweep[1], low, sweep[2], sweep[3], last]

    assert places(team.vera) == {run: place for place, run in enumerate(expected, 1)}
    assert one_at_a_time(team.service) == expected


def test_the_next_device_goes_to_whoever_is_using_least(team_on_each):
    team = team_on_each
    hers = team.alice.submit(4)
    assert [claim(team.service).job.id for _ in range(2)] == hers[:2]
    his = team.bob.submit(4)
    assert drain(team.service) == [*his[:2], hers[2], his[2], hers[3], his[3]]


def test_a_priority_changes_while_a_run_waits_and_only_an_administrators_passes_others(team_on_each):
    team = team_on_each
    hers, his = team.alice.submit(2), team.bob.submit(3)
    assert team.bob(f"PATCH /runs/{his[2]}", json={"priority": 9})["queue_place"] == 2
    assert team.ada(f"PATCH /runs/{his[1]}", json={"priority": 1})["queue_place"] == 1
    assert one_at_a_time(team.service) == [his[1], hers[0], his[2], hers[1], his[0]]
    team.alice("PATCH /experiments/1", 409, json={"priority": 1})


def test_racing_workers_keep_to_a_persons_limit_and_serve_the_others(team_on_each):
    team = team_on_each
    team.ada("PATCH /users/alice", json={"max_running_jobs": 2})
    hers, his = team.alice.submit(10), team.bob.submit(5)
    with ThreadPoolExecutor(4) as pool:
        claimed = [run for each in pool.map(drain, [team.service] * 4) for run in each]
    assert sorted(claimed + drain(team.service)) == hers[:2] + his
    waiting = team.bob(f"GET /runs/{hers[2]}")
    assert (waiting["queue_place"], waiting["waiting_for"]) == (1, "alice may train 2 runs at a time.")

    team.ada("PATCH /users/alice", json={"max_running_jobs": None})
    assert drain(team.service) == hers[2:]


def test_a_stack_keeps_to_the_limit_too(team):
    announce(team.service, 1)
    team.ada("PATCH /users/alice", json={"max_running_jobs": 3})
    hers = team.alice.submit(10, steps=STEPS)
    assert claim_stack(team.service) == hers[:3]


@pytest.mark.parametrize("priority", [0, 1])
def test_a_long_stack_makes_room_for_a_colleague_but_not_for_its_owner(team, priority):
    announce(team.service, 1)
    team.ada.submit(2, steps=STEPS, priority=priority)
    stack = [
        change(team.service, run, lambda _, run: setattr(run, "seconds_left", 900))
        for run in claim_stack(team.service)
    ]

    def makes_room(seconds):
        with team.service.database.reading() as session:
            return is_hoarding(session, CPU_RUNS, stack, False, 0, seconds)

    team.ada.submit()
    assert not makes_room(1000)
    (his,) = team.bob.submit()
    assert [makes_room(1), makes_room(20)] == [False, not priority]
    change(team.service, his, lambda _, run: setattr(run, "attempt", 1))
    assert [makes_room(20), makes_room(1000)] == [False, not priority]
    for run in stack:
        change(team.service, run.id, transitions.interrupt, "pause", "")
    assert read(team.service, claim(team.service).job.id).owner == ("ada" if priority else "bob")


def test_past_their_stored_bytes_a_person_can_add_nothing_until_they_delete(team_on_each):
    team = team_on_each
    team.ada("PATCH /users/alice", json={"max_stored_bytes": 5000})
    team.alice.submit(2)
    finish_next(team.service, bytes(4000))
    assert team.alice("GET /me")["stored_bytes"] == 4000
    assert "4 kB of the 5 kB" in team.alice("POST /runs/1/predictions", 413, content=bytes(1001))["detail"]
    finish_next(team.service, bytes(4000))
    team.alice("POST /experiments", 413, json=tiny_spec())
    team.alice("POST /datasets", 413, data={"name": "more"}, files={"file": b"1,2"})
    team.bob.submit()

    team.alice("DELETE /runs/1")
    team.alice("POST /experiments", 413, json=tiny_spec())
    team.alice("DELETE /trash")
    team.alice.submit()
