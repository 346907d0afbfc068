"""Each default limit, on a real server that has too little memory and CPU time to be careless."""

import io
import json
import resource
import socket
import zipfile

import numpy as np
import pytest

from tests.api.conftest import assert_problem
from tests.datasets.prepared import zipped
from tests.datasets.test_refusals import IMAGES, png_header
from tests.support.live import LiveService
from tests.support.specs import MLP, tiny_spec

SPARE_BYTES = 2**30
SPARE_CPU_SECONDS = 30


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with LiveService(tmp_path_factory.mktemp("capped"), workers=0) as service:
        (server,) = service.family()
        memory, seconds = (
            server.memory_info().data + SPARE_BYTES,
            int(sum(server.cpu_times()[:2])) + SPARE_CPU_SECONDS,
        )
        server.rlimit(resource.RLIMIT_DATA, (memory, memory))
        server.rlimit(resource.RLIMIT_CPU, (seconds, seconds))
        yield service


def nested(depth):
    layers = [{"type": "relu"}]
    for _ in range(depth):
        layers = [{"type": "residual", "layers": layers}]
    return layers


def doubled_by_aliases(times):
    blocks = [f"&l{n + 1} {{type: residual, layers: [*l{n}, *l{n}]}}" for n in range(times)]
    return f"{{dataset: digits, network: {{layers: [&l0 {{type: relu}}, {', '.join(blocks)}]}}}}"


def mlp(widths):
    return {"preset": {"type": "mlp", "hidden_channels": widths}}


HUNDRED = list(range(1, 101))
WIDE = [MLP[0], *[{"type": "linear", "features": 100_000}] * 2, MLP[-1]]
DEEP = {"dataset": "digits", "network": mlp([8] * 5000)}
SWEEP = dict.fromkeys(["training.steps", "training.batch_size", "priority", "training.warmup_steps"], HUNDRED)
LONG = [{"type": "relu"}] * 995 + MLP
RATES = {"training.optimizer.lr": [rate / 1000 for rate in range(1000)]}
DEEP_AND_SWEPT = tiny_spec(network=mlp([8] * 300), sweep={"network.norm.eps": list(range(1, 1001))})
PADDED = [{"type": "conv", "channels": 64, "padding": 1024}, "global_avg_pool", "linear"]

PAST_A_LIMIT = {
    "bytes": (" " * 1_000_001, 413, "MAX_SPEC_BYTES"),
    "aliases": (doubled_by_aliases(15), 413, "MAX_SPEC_BYTES"),
    "layers": (json.dumps(tiny_spec(layers=[{"type": "relu"}] * 1001 + MLP)), 422, "MAX_LAYERS"),
    "layers of a preset": (json.dumps(DEEP), 422, "MAX_LAYERS"),
    "nesting": (json.dumps(tiny_spec(layers=nested(17) + MLP)), 422, "MAX_NESTING"),
    "brackets": ("[" * 500_000, 422, "MAX_NESTING"),
    "runs": (json.dumps(tiny_spec(seeds=HUNDRED, sweep=SWEEP)), 422, "MAX_RUNS_PER_EXPERIMENT"),
    "parameters": (json.dumps(tiny_spec(layers=WIDE)), 422, "MAX_PARAMETERS"),
    "layers times runs": (json.dumps(tiny_spec(layers=LONG, sweep=RATES)), 422, "MAX_EXPERIMENT_BYTES"),
    "layers times networks": (json.dumps(DEEP_AND_SWEPT), 422, "MAX_EXPERIMENT_LAYERS"),
    "activations": (json.dumps(tiny_spec(layers=PADDED)), 422, "MAX_RUN_MEMORY_BYTES); use a smaller batch"),
    "ranks": (
        json.dumps(tiny_spec(resources={"ranks": 64}, training={"batch_size": 128})),
        422,
        "BYTES); each rank",
    ),
    "weights": (json.dumps(tiny_spec(network=mlp([31500, 31500]))), 422, "BYTES); most is for copies"),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_spec_past_a_limit_is_refused_by_the_limits_name(capped, limit):
    body, status, setting = PAST_A_LIMIT[limit]
    answer = capped.api.post("/experiments", content=body)
    assert_problem(answer, status, setting)


def test_a_spec_at_the_limits_is_taken(capped):
    assert len(capped.submit(tiny_spec(layers=nested(16) + MLP, seeds=list(range(1000))))) == 1000


def test_an_upload_past_the_limit_is_refused_before_it_is_sent(capped):
    head = (
        "POST /api/v1/datasets HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4000000001\r\n"
        "Content-Type: multipart/form-data; boundary=x\r\nConnection: close\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", capped.api.base_url.port), timeout=60) as connection:
        connection.sendall(head.encode())
        answer = connection.makefile().read()
    assert answer.startswith("HTTP/1.1 413")
    assert "NORMLAB_MAX_UPLOAD_BYTES" in answer


def test_arrays_that_would_unpack_past_the_limit_are_refused(capped):
    upload = io.BytesIO()
    with zipfile.ZipFile(upload, "w") as archive:
        for name, shape in {"x": (20_000, 1000, 1000), "y": (20_000,)}.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "|u1", "fortran_order": False, "shape": shape}
                )
                member.write(bytes([0, 1]) * 10_000)
        archive.getinfo("x.npy").file_size = 20 * 10**9

    answer = capped.api.post(
        "/datasets", data={"name": "huge"}, files={"file": ("huge.npz", upload.getvalue())}
    )
    assert_problem(answer, 413, "NORMLAB_MAX_UNPACKED_BYTES")


@pytest.mark.parametrize("side", [13_000, 20_000])
def test_an_image_past_the_limit_is_refused_before_it_is_decoded(capped, side):
    upload = {"file": zipped(IMAGES | {"a/9.png": png_header(side)})}
    assert_problem(capped.api.post("/datasets", data={"name": "wide"}, files=upload), 413, "MAX_IMAGE_PIXELS")
