"""Brokers, databases and containers as other people have set them up."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import kombu.pools
import pytest
from kombu.exceptions import OperationalError
from packaging.requirements import Requirement
from sqlalchemy import event, func, select, text

from normlab.service.queue.broker import Broker
from normlab.service.store import schema
from normlab.service.store.database import Database
from normlab.service.store.tables import Run
from normlab.settings import Settings
from tests.support.live import NORMLAB, LiveService
from tests.support.recovery import sturdy_spec, wait_until_saved
from tests.support.s3 import Outage, s3_bucket
from tests.support.servers import PgBouncer, TlsRedis
from tests.support.specs import ENDLESS
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]


def open_database(url):
    return closing(Database.from_settings(Settings(database_url=url)))


@pytest.mark.parametrize("variable", ["BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"])
def test_another_applications_celery_variables_are_ignored(settings, monkeypatch, variable):
    monkeypatch.setenv(f"CELERY_{variable}", "memory://")
    celery = Broker(settings).celery
    assert celery.conf.result_backend is None
    for connection in (celery.connection_for_read(), celery.connection_for_write()):
        assert connection.hostname == f"sqlite:///{settings.data_dir}/broker.sqlite"


def test_rediss_checks_the_certificate_and_its_name():
    def wake_up(url):
        kombu.pools.reset()  # It would reuse a connection that has other TLS options.
        Broker(Settings(broker_url=url)).wake_up("any")

    with TlsRedis() as redis:
        trusted = redis.url()
        untrusted = trusted.partition("?")[0]
        wake_up(trusted)
        wake_up(f"{untrusted}?ssl_cert_reqs=none")
        with pytest.raises(OperationalError, match=r"self.signed certificate"):
            wake_up(untrusted)
        with pytest.raises(OperationalError, match="Hostname mismatch"):
            wake_up(trusted.replace("127.0.0.1", "localhost"))


def test_the_database_urls_own_options_hold_beside_ours(postgres):
    url = postgres.create_database()
    with open_database(url) as database, database.writing() as session:
        session.execute(text("CREATE SCHEMA lab"))

    with open_database(f"{url}?options=-csearch_path%3Dlab") as database:
        schema.upgrade(database)
        with database.writing() as session:
            assert session.scalar(text("SELECT schemaname FROM pg_tables WHERE tablename = 'runs'")) == "lab"
            assert session.scalar(text("SHOW idle_in_transaction_session_timeout")) == "10s"


@pytest.mark.parametrize(("query", "seconds"), [("", "5"), ("?connect_timeout=42", "42")])
def test_the_database_urls_own_timeout_holds(postgres, query, seconds):
    asked = {}
    with open_database(postgres.url() + query) as database:
        event.listen(database.engine, "do_connect", lambda *arguments: asked.update(arguments[-1]))
        database.engine.connect().close()
    assert asked["connect_timeout"] == seconds


def test_pgbouncer_may_share_one_connection_among_processes(postgres):
    name = postgres.create_database().rpartition("/")[2]
    with (
        PgBouncer(postgres) as pooler,
        open_database(pooler.url(name)) as first,
        open_database(pooler.url(name)) as second,
    ):
        schema.upgrade(first)
        for database in [first, second] * 8:  # psycopg would prepare a statement at its sixth use.
            with database.writing() as session:
                assert session.scalar(select(func.count(Run.id))) == 0
        with first.reading() as session:
            assert session.scalar(text("SHOW idle_in_transaction_session_timeout")) == "0"


@pytest.mark.slow
def test_a_run_waits_while_s3_answers_500(tmp_path, monkeypatch):
    outage = Outage()
    with s3_bucket(outage) as (url, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        with LiveService(tmp_path, storage_url=url) as service:
            (run_id,) = service.submit(sturdy_spec(ENDLESS))
            wait_until_saved(service, run_id, times=1)
            outage.status = 500
            eventually(
                lambda: outage.refused > 3 and "waits until it can write" in service.log(), service.log
            )
            assert service.api.get(f"/runs/{run_id}/checkpoints/last/model.json").status_code == 503
            outage.status = None
            assert wait_until_saved(service, run_id)["interruptions"] == []
            service.post(f"/runs/{run_id}/cancel")
            service.wait_for(run_id, "cancelled")


def test_the_pins_leave_the_cuda_version_to_pytorch():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    ranges = {pin.name: pin.specifier for pin in (Requirement(line) for line in lines if line[0] != "#")}
    assert "12.9.8" in ranges["cuda-bindings"]
    chosen_by_pytorch = ("cuda-bindings", "cuda-toolkit", "nvidia-", "triton")
    assert [name for name in ranges if name.startswith(chosen_by_pytorch) and "==" in str(ranges[name])] == []


@pytest.mark.parametrize("command", ["serve", "demo", "worker", "migrate"])
def test_without_fcntl_the_service_asks_for_linux(tmp_path, command):
    program = (
        f"import runpy, sys; sys.modules['fcntl'] = None; runpy.run_path({NORMLAB!r}, run_name='__main__')"
    )
    ended = subprocess.run(
        [sys.executable, "-c", program, command], cwd=tmp_path, capture_output=True, text=True
    )
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 1), ended.stderr
    assert "needs Linux. On Windows, run it in WSL" in ended.stderr
