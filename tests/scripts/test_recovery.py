"""A script while its worker or the API is killed, on PostgreSQL, Redis and S3."""

import signal

import pytest

from tests.scripts.conftest import have_ended, submit, wait_for_line
from tests.support.cluster import TOKEN, running_cluster
from tests.support.s3 import s3_bucket
from tests.support.waiting import eventually

COUNTING = """
    import os, pathlib, time
    attempt = os.environ["NORMLAB_ATTEMPT"]
    with pathlib.Path(os.environ["NORMLAB_OUTPUT_DIR"], "attempts").open("a") as file:
        file.write(attempt)
    print("process:", os.getpid())
    time.sleep(600 if attempt != "3" else 0)
"""


@pytest.mark.slow
def test_it_goes_on_elsewhere_with_its_outputs_and_never_runs_twice_at_once(
    tmp_path, script_dir, monkeypatch
):
    with s3_bucket() as (url, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        settings = {"storage_url": url, "run_code": 1, "script_dir": script_dir, "lease_seconds": 8}
        with running_cluster(tmp_path, 2, **settings) as cluster:
            service = cluster.service
            run_id = submit(service, COUNTING, token=TOKEN)

            def has_stored(text):
                return service.api.get(f"/runs/{run_id}/outputs/attempts").text == text

            first = wait_for_line(service, run_id, "process:")
            service.kill()
            service.start()
            eventually(lambda: has_stored("1"), cluster.logs)
            assert not have_ended(first)

            frozen = cluster.worker_of(service.get(f"/runs/{run_id}")).process
            frozen.send_signal(signal.SIGSTOP)
            try:
                second = wait_for_line(service, run_id, "process:", 2)
                assert have_ended(first)
            finally:
                frozen.send_signal(signal.SIGCONT)

            eventually(lambda: has_stored("12"), cluster.logs)
            cluster.worker_of(service.get(f"/runs/{run_id}")).process.kill()
            service.wait_for(run_id)
            assert have_ended(second)
            assert has_stored("123")
