"""Celery, set up to carry one message: "claim jobs until none is left"."""

import fcntl
import os
import sqlite3
import ssl
from contextlib import closing

from celery import Celery
from kombu.transport import sqlalchemy as sqlalchemy_transport

from normlab.settings import Settings

WAKE_UP_TASK = "normlab.claim_runs"

# The default is a second. As a transport option it would reach create_engine and raise TypeError.
sqlalchemy_transport.Transport.polling_interval = 0.1


class Broker:
    def __init__(self, settings: Settings) -> None:
        # These variables are another application's, and Celery prefers them to any setting in code.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        # Its one fixup would load the project that DJANGO_SETTINGS_MODULE names.
        self.celery = Celery("normlab", set_as_current=False, fixups=[])
        self.celery.conf.update(
            # Otherwise a busy worker holds a second message while another worker idles.
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            task_ignore_result=True,
            task_publish_retry=False,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            worker_enable_remote_control=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
        )
        self._file = None if settings.broker_url else settings.data_dir / "broker.sqlite"
        if settings.broker_url is None:
            self.celery.conf.update(
                broker_url=f"sqla+sqlite:///{self._file}",
                broker_transport_options={"connect_args": {"timeout": 30}},
            )
        else:
            url = settings.broker_url.get_secret_value()
            self.celery.conf.update(
                broker_url=url,
                # kombu would accept any certificate. The URL's own `ssl_` options take the place of this.
                broker_use_ssl=url.lower().startswith("rediss:") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
                worker_disable_prefetch=True,
                broker_transport_options={
                    # With it, a long task comes twice, and an ack lost in an outage deafens the worker.
                    "ack_emulation": False,
                    # Without these, one send to a frozen server takes half a minute.
                    "socket_timeout": 2,
                    "socket_connect_timeout": 2,
                    "max_retries": 0,
                },
            )

    def declare(self, queue: str) -> None:
        """Create the embedded broker's file and queue, one process at a time: kombu's own way races."""
        if self._file is None:
            return
        with self._file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with closing(sqlite3.connect(self._file, timeout=30)) as database:
                database.execute("PRAGMA journal_mode=WAL")
            with self.celery.connection_for_write() as connection:
                connection.default_channel.queue_declare(queue)

    def wake_up(self, queue: str) -> None:
        self.celery.send_task(WAKE_UP_TASK, queue=queue)
        if self._file is not None:
            # This transport only hides the messages that it has delivered.
            with closing(sqlite3.connect(self._file, timeout=30)) as database, database:
                database.execute("DELETE FROM kombu_message WHERE NOT visible")
