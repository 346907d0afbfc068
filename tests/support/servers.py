"""A real PostgreSQL and a real Redis, on free loopback ports."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import redis

from tests.support.programs import find_program, free_port
from tests.support.waiting import eventually


class Server:
    stop_signal = signal.SIGTERM
    user = None

    def __enter__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="normlab-test-"))
        self.prepare()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        pass

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, user=self.user, cwd=self.folder
            )
        eventually(self.answers, lambda: f"a server that logged {(self.folder / 'log').read_text()}", 60)

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(self.stop_signal)
        self.process.wait(60)


class Postgres(Server):
    stop_signal = signal.SIGINT  # Its "fast" shutdown, which does not wait for clients.
    password = "password-that-no-log-may-show"

    def prepare(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self.programs = Path(find_program("initdb", package="postgresql", folders=debian)).parent
        self.serials = itertools.count()
        if os.geteuid() == 0:  # It refuses to run as root.
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        initdb = [self.programs / "initdb", "--no-sync", "-U", "normlab", "-A", "trust", "-E", "UTF8", "data"]
        subprocess.run(initdb, check=True, capture_output=True, user=self.user, cwd=self.folder)

    def command(self):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-k", self.folder]
        return [self.programs / "postgres", "-D", "data", "-F", *where]

    def url(self, database="postgres"):
        return f"postgresql://normlab:{self.password}@127.0.0.1:{self.port}/{database}"

    def answers(self):
        try:
            psycopg.connect(self.url()).close()
        except psycopg.OperationalError:
            return False
        return True

    def create_database(self, template="template1"):
        """The URL of a new database: an empty one, or a copy of `template`."""
        name = f"test_{next(self.serials)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)


class Redis(Server):
    password = "redis-password-that-no-log-may-show"

    def command(self):
        program = find_program("redis-server", package="redis-server")
        where = ["--bind", "127.0.0.1", "--port", str(self.port)]
        return [program, *where, "--save", "", "--requirepass", self.password]

    def url(self):
        return f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    def answers(self):
        try:
            with redis.Redis.from_url(self.url()) as client:
                return client.ping()
        except redis.ConnectionError:
            return False


def make_certificate(folder):
    """It and its key. It is signed by itself, and valid for 127.0.0.1 alone."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = [find_program("openssl", package="openssl"), "req", "-x509", "-noenc", "-subj", "/CN=test"]
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-keyout", key]
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate]
    subprocess.run([*request, *new_key, *names], check=True, capture_output=True)
    return certificate, key


class TlsRedis(Redis):
    def prepare(self):
        self.certificate, self.key = make_certificate(self.folder)

    def command(self):
        files = ["--tls-cert-file", self.certificate, "--tls-key-file", self.key, "--tls-auth-clients", "no"]
        return [*super().command(), "--port", "0", "--tls-port", str(self.port), *files]

    def url(self):
        return f"rediss://:{self.password}@127.0.0.1:{self.port}/0?ssl_ca_certs={self.certificate}"


class PgBouncer(Postgres):
    """In transaction mode, with one connection to a `Postgres` that all of its clients share."""

    stop_signal = signal.SIGKILL  # A background job inherits SIGQUIT, its quick shutdown, as ignored.

    def __init__(self, postgres):
        self.postgres = postgres

    def prepare(self):
        self.user = self.postgres.user
        self.folder.chmod(0o755)
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port} user=normlab\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )

    def command(self):
        return [find_program("pgbouncer", package="pgbouncer", folders=["/usr/sbin"]), "pgbouncer.ini"]
