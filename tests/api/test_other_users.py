"""What another user of the same machine can reach, and what a job's process is told."""

import os
import pty
import re
import socket
import subprocess

import httpx
import psutil
import pytest
from pydantic import ValidationError

from normlab.errors import CannotStart
from normlab.service.context import Service
from normlab.service.data_folder import token_file, token_of
from normlab.settings import Settings, environment_without_secrets
from normlab.web import peers
from normlab.web.serve import migrate
from normlab_workers.supervisor.process import PREDICTIONS_ONLY, JobProcess
from tests.support.live import NORMLAB
from tests.support.nginx import BareNginx
from tests.support.programs import find_program
from tests.support.waiting import eventually

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as a second user needs root")


def status_for(user, url, *options):
    curl = [find_program("curl", package="curl"), "--noproxy", "*", "-so", os.devnull, "-w", "%{http_code}"]
    return int(subprocess.run([*curl, *options, url], user=user, capture_output=True, check=True).stdout)


@needs_root
def test_only_the_user_who_started_the_service_gets_in_without_a_token(service):
    runs = f"{service.url}/api/v1/runs"
    token = token_file(Settings(data_dir=service.data_dir)).read_text().strip()

    assert status_for(os.geteuid(), runs) == 200
    assert status_for(NOBODY, runs) == 401
    assert status_for(NOBODY, f"{runs}/1", "-X", "DELETE") == 401
    assert status_for(NOBODY, runs, "-H", f"Authorization: Bearer {token}") == 200
    assert status_for(NOBODY, f"{service.url}/healthz") == 200


@needs_root
def test_a_header_cannot_name_the_owners_connection(service):
    with socket.create_connection(("127.0.0.1", httpx.URL(service.url).port)) as owners:
        header = f"X-Forwarded-For: 127.0.0.1:{owners.getsockname()[1]}"
        assert status_for(NOBODY, f"{service.url}/api/v1/runs", "-H", header) == 401


def test_a_proxy_that_the_owner_runs_lets_nobody_in(service):
    with BareNginx(service.url) as proxy:
        assert httpx.get(f"{proxy.url}/api/v1/runs", trust_env=False).status_code == 401
    for header in ("Forwarded", "Via", "X-Forwarded-For", "X-Real-IP"):
        assert service.api.get("/runs", headers={header: "127.0.0.1"}).status_code == 401


def test_the_apis_port_is_all_that_the_service_opens(service):
    sockets = [each for process in service.family() for each in process.net_connections("inet")]
    listening = {each.laddr for each in sockets if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}
    assert listening == {("127.0.0.1", httpx.URL(service.url).port)}


def test_in_a_terminal_serve_prints_a_link_that_logs_in_and_in_a_log_no_token(settings, service):
    screen, terminal = pty.openpty()
    command = [NORMLAB, "serve", "--port", "0", "--workers", "0", "--data-dir", settings.data_dir]
    with os.fdopen(screen) as shown, subprocess.Popen(command, stdout=terminal) as serving:
        os.close(terminal)
        try:
            link = next(found[0] for line in shown if (found := re.search(r"http\S+token=\w+", line)))
            with httpx.Client(headers={"Via": "a proxy"}, trust_env=False) as stranger:
                assert stranger.get(link[:-1]).status_code == 403
                assert "Log out" in stranger.get(link, follow_redirects=True).text
        finally:
            serving.terminate()
    assert token_of(Settings(data_dir=service.data_dir)) not in service.log()


@needs_root
@pytest.mark.parametrize("ask", [peers.ask_sock_diag, peers.read_socket_tables])
@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
def test_the_kernel_names_a_connections_user_until_it_is_closed(ask, family, host):
    with socket.create_server((host, 0), family=family) as listener, socket.socket(family) as client:
        os.fchown(client.fileno(), NOBODY, NOBODY)
        client.connect(listener.getsockname())
        ends = client.getsockname()[:2], listener.getsockname()[:2]
        with listener.accept()[0]:
            assert ask(*ends) == NOBODY
            client.close()
            assert ask(*ends) is None


def test_a_connection_from_another_system_has_no_user_even_if_its_port_listens_here():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()
        assert peers.user_of(port, ("127.0.0.1", 1)) is None
    assert peers.user_of(port, ("127.0.0.1", 1)) is None


def open_to_others(folder):
    return {path.name for path in [folder, *folder.iterdir()] if path.stat().st_mode & 0o077}


def test_new_folders_are_private(tmp_path):
    settings = Settings(data_dir=tmp_path / "data", storage_url=str(tmp_path / "storage"))
    migrate(settings)
    assert open_to_others(tmp_path).isdisjoint({"data", "storage"})


def test_an_existing_data_folder_is_closed(settings):
    settings.data_dir.chmod(0o755)
    Service.open(settings)
    assert settings.data_dir.stat().st_mode & 0o777 == 0o700


def test_in_a_folder_with_other_files_only_the_services_own_are_closed(settings):
    (notes := settings.data_dir / "notes.txt").touch()
    for path in (settings.data_dir, notes):
        path.chmod(0o755)
    migrate(settings)
    token_of(settings)
    assert open_to_others(settings.data_dir) == {"data", "notes.txt"}


def test_the_kept_token_outlasts_a_restart_and_an_emptied_one_opens_nothing(settings):
    assert token_of(settings) == token_of(settings)
    token_file(settings).write_text("\n")
    with pytest.raises(CannotStart, match="Remove it"):
        token_of(settings)


@pytest.mark.parametrize("token", ["x", "eleven long", " " * 20])
def test_a_short_token_is_refused(token):
    with pytest.raises(ValidationError, match="12 characters"):
        Settings(token=token)


def test_a_jobs_process_inherits_what_it_needs_and_no_secret(monkeypatch):
    secret = ["NORMLAB_TOKEN", "normlab_database_url", "NORMLAB_BROKER_URL", "AWS_SECRET_ACCESS_KEY"]
    secret += ["AWS_SESSION_TOKEN", "PGPASSWORD", "REDIS_PASSWORD", "HF_TOKEN", "WANDB_API_KEY"]
    needed = ["CUDA_VISIBLE_DEVICES", "NCCL_DEBUG", "NORMLAB_WORKER_BACKEND", "TOKENIZERS_PARALLELISM"]
    for name in secret + needed:
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("SOME_DSN", "postgresql://me:hidden@db/lab")

    job = JobProcess(module=PREDICTIONS_ONLY)
    try:
        inherited = eventually(lambda: job.ranks()[0].environ(), "its environment")
    finally:
        job.close()
    assert inherited.keys() & {*secret, *needed, "SOME_DSN"} == set(needed)
    assert inherited == environment_without_secrets()
