"""What awkward loads cost the API, in its own CPU-seconds and memory.

    python -m benchmarks.load [--streams 1000] [--seconds 15]

It starts the API itself, on loopback and without workers.
"""

import argparse
import resource
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.live import LiveService
from tests.support.specs import MLP, tiny_spec


@contextmanager
def cost_of(service: LiveService, what: str) -> Iterator[None]:
    (server,) = service.family()
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak of its resident memory.
    before, resident = sum(server.cpu_times()[:2]), server.memory_info().rss
    yield
    peak = int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(
        f"{what}: {sum(server.cpu_times()[:2]) - before:.2f} CPU-seconds, {(peak - resident) / 1e6:+.0f} MB"
    )


def read_until(stream: socket.socket, text: bytes) -> None:
    heard = b""
    while text not in heard:
        chunk = stream.recv(65536)
        assert chunk, "the stream has ended"
        heard += chunk


def idle_streams(service: LiveService, count: int, seconds: float) -> None:
    """Nine in ten follow a queued run of their own, and the others the list of all runs."""
    run_ids = service.submit(tiny_spec(seeds=list(range(1000))))
    with ExitStack() as held:
        streams = []
        for index in range(count):
            path = f"/runs/{run_ids[index % 1000]}/events" if index % 10 else "/events"
            stream = held.enter_context(
                socket.create_connection(("127.0.0.1", service.api.base_url.port), 60)
            )
            stream.sendall(f"GET /api/v1{path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            streams.append(stream)
        for stream in streams:
            read_until(stream, b"event: ")
        # Each stream looks once more after its first poll. A later change waits behind all of those.
        time.sleep(1)
        service.post(f"/runs/{run_ids[2]}/pause")
        read_until(streams[2], b"paused")
        with cost_of(service, f"{count:,} idle streams, for {seconds:g} s"):
            time.sleep(seconds)

        began = time.monotonic()
        service.post(f"/runs/{run_ids[1]}/pause")
        read_until(streams[1], b"paused")
        print(f"a change reaches its stream in {time.monotonic() - began:.2f} s")


def large_experiments(service: LiveService) -> None:
    experiment = service.post("/experiments", tiny_spec(seeds=list(range(1000))))
    with cost_of(service, "cancelling 1,000 queued runs, with an answer that lists them"):
        service.post(f"/experiments/{experiment['id']}/cancel")

    for layers, values in ((1000, 1000), (1000, 100), (100, 1000)):
        sweep = {"network.norm.eps": list(range(1, values + 1))}
        spec = tiny_spec(layers=["relu"] * (layers - len(MLP)) + MLP, sweep=sweep)
        with cost_of(service, f"submitting {values:,} different networks of {layers:,} layers"):
            print(f"answer {service.api.post('/experiments', json=spec).status_code} to", end=" ")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=15)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder, LiveService(Path(folder), workers=0) as service:
        idle_streams(service, options.streams, options.seconds)
        large_experiments(service)


if __name__ == "__main__":
    main()
