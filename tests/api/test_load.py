"""A real server with many requests open at once. What they cost is counted in queries, never in seconds."""

import asyncio
import json
import socket
from contextlib import ExitStack, aclosing, contextmanager

import httpx
import pytest
from sqlalchemy import event

from normlab.records import Series
from normlab.schema.tags import LabelChanges
from normlab.service import experiments, tagging, trash
from normlab.service.news import ActivityTopic, RunTopic, read_states
from normlab.service.store import workers
from normlab.web.watcher import Watcher
from normlab_workers.protocol import Logged, Progress
from tests.support.live import LiveService, kill
from tests.support.specs import tiny_spec
from tests.support.stores import PLENTY, journal_of_next_claim, queue_runs
from tests.support.waiting import eventually

TOKEN = "the token of this test"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("load"), workers=0, token=TOKEN) as service:
        yield service


@contextmanager
def counting_statements(service):
    statements = []

    def count(_connection, _cursor, statement, *_):
        statements.append(statement)

    event.listen(service.database.engine, "before_cursor_execute", count)
    yield statements
    event.remove(service.database.engine, "before_cursor_execute", count)


def send(server, request_line, headers, body):
    """An open connection that has sent this much."""
    connection = socket.create_connection(("127.0.0.1", server.api.base_url.port), timeout=60)
    lines = [f"{request_line} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {TOKEN}", *headers]
    connection.sendall("\r\n".join([*lines, "", body]).encode())
    return connection


def test_one_poll_of_a_few_queries_serves_a_thousand_streams_and_wakes_only_those_with_news(store):
    run_ids = queue_runs(store, 500)
    topics = [*map(RunTopic, run_ids), *map(ActivityTopic, [None, *range(1, 500)])]
    heard = []

    async def listen(watcher, topic):
        async with aclosing(watcher.follow(topic, None)) as states:
            async for _ in states:
                heard.append(topic)

    async def until_heard(count):
        async with asyncio.timeout(60):
            while len(heard) < count:
                await asyncio.sleep(0.01)

    async def follow_all():
        watcher = Watcher(store.database)
        async with asyncio.TaskGroup() as listeners:
            for topic in topics:
                listeners.create_task(listen(watcher, topic))
            await until_heard(1000)
            journal_of_next_claim(store)
            await until_heard(1003)
            watcher.close()

    with counting_statements(store) as statements, store.database.reading() as session:
        read_states(session, topics)
    assert 0 < len(statements) <= 6
    asyncio.run(follow_all())
    assert sorted(heard[1000:], key=str) == [ActivityTopic(1), ActivityTopic(None), RunTopic(1)]


def test_whatever_a_runs_stream_shows_changes_its_state(store):
    queue_runs(store, 2)
    journal = journal_of_next_claim(store)

    def announce_a_worker():
        with store.database.writing() as session:
            workers.announce(session, "new", cores=1, gpus=0, memory_bytes=PLENTY, devices=[], seconds=60)

    def state_of(run_id):
        with store.database.reading() as session:
            return read_states(session, [RunTopic(run_id)])

    for run_id, change in [
        (1, lambda: journal.record(Logged(message="a line"))),
        (1, lambda: journal.record(Progress(step=0, series={"lr": Series(steps=[0], values=[1])}))),
        (1, lambda: tagging.label_run(store, 1, LabelChanges(tags=["a"]))),
        (1, lambda: tagging.label_experiment(store, 1, LabelChanges(name="another"))),
        (2, announce_a_worker),
        (2, lambda: experiments.cancel(store, 1)),
        (2, lambda: trash.delete_experiment(store, 1)),
    ]:
        before = state_of(run_id)
        assert state_of(run_id) == before
        change()
        assert state_of(run_id) != before


def test_a_stream_tells_of_a_change_and_ends_with_its_login(server):
    with httpx.Client(base_url=server.url, timeout=60) as browser:
        browser.post("/login", data={"token": TOKEN})
        with browser.stream("GET", "/api/v1/events") as stream:
            activities = (json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:"))
            queued = next(activities)["run_counts"].get("queued", 0)
            server.submit(tiny_spec())
            assert next(activities)["run_counts"]["queued"] == queued + 1

            browser.post("/logout")
            assert list(activities) == []


def test_a_client_that_leaves_in_the_middle_of_a_request_is_no_error(server):
    def refused():
        lines = server.api.get(f"{server.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if "_count{" in line and '"400"' in line)

    requests = [
        "POST /api/v1/experiments",
        "POST /experiments/new/preview",
        "POST /api/v1/tracking/some-key/events",
        "PUT /api/v1/tracking/some-key/checkpoints/last?step=1",
    ]
    for request in requests:
        send(server, request, ["Content-Length: 100"], "{").close()

    eventually(lambda: refused() == len(requests), server.log, 30)
    assert "Traceback" not in server.log()


def test_cancelling_a_thousand_runs_takes_a_few_statements(store):
    queue_runs(store, 1000)
    with counting_statements(store) as statements:
        experiments.cancel(store, 1)
    assert 0 < len(statements) < 20


def test_waiting_uploads_hold_up_nothing_else_and_a_restart_removes_their_scratch(server):
    body = "".join(
        f'--x\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n{value}\r\n'
        for name, more, value in [("name", "", "table"), ("file", '; filename="a.csv"', "a,b\n1,2")]
    )
    body += "--x--"
    headers = ["Content-Type: multipart/form-data; boundary=x", f"Content-Length: {len(body)}"]

    def frozen_readers():
        readers = server.family("normlab.datasets.child")
        for reader in readers:
            reader.suspend()
        return len(readers) == 2

    with ExitStack() as connections:
        for _ in range(45):
            connections.enter_context(send(server, "POST /api/v1/datasets", headers, body))
        connections.callback(lambda: kill(server.family()))
        eventually(frozen_readers, "two uploads to be read", 60)

        assert server.api.get(f"{server.url}/healthz", timeout=30).is_success
        assert server.get("/runs/{}".format(*server.submit(tiny_spec())))["status"] == "queued"

    scratch = server.data_dir / "scratch"
    assert len(list(scratch.iterdir())) == 2
    server.kill()
    server.start()
    eventually(lambda: not list(scratch.iterdir()), "the scratch files to go", 30)
