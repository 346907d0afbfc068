"""A script's environment variables. Of the worker's own, it gets only those that are listed here."""

import json
import os
import re
import sys
from pathlib import Path

from normlab.settings import environment_without_secrets
from normlab.spec.script import ScriptSpec
from normlab_workers.protocol import NodeOrders
from normlab_workers.supervisor.capacity import Allocation
from normlab_workers.supervisor.scripts.workspace import Workspace, package_folders

_PASSED_ON = re.compile(
    r"LANG|LC_\w+|TZ|LD_LIBRARY_PATH|CUDA_(HOME|DEVICE_ORDER)|NCCL_\w+|OMP_WAIT_POLICY|NORMLAB_URL"
    r"|(?i:(https?|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|HF_ENDPOINT"
    r"|UV_((DEFAULT_)?INDEX|(EXTRA_)?INDEX_URL|FIND_LINKS|NO_INDEX|OFFLINE|TORCH_BACKEND|NATIVE_TLS|HTTP_TIMEOUT)"
)
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def base_variables(space: Workspace, environment: Path | None) -> dict[str, str]:
    """For a virtual environment, or for the worker's own. Either can import the worker's normlab."""
    links = space.folder / "packages"
    if not links.exists():
        links.mkdir()
        links.chmod(0o755)
        for package in package_folders():
            (links / package.name).symlink_to(package)
    programs = environment / "bin" if environment else Path(sys.executable).parent
    modules = [str(links), *([] if environment else os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {
        name: value for name, value in environment_without_secrets().items() if _PASSED_ON.fullmatch(name)
    } | {
        "PATH": os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(filter(None, modules)),
        "PYTHONUNBUFFERED": "1",
        "HOME": str(space.home),
        "TMPDIR": str(space.temporary),
        "USER": "normlab-script",  # PyTorch asks for it, and the user has no account.
    }


def run_variables(space: Workspace, spec: ScriptSpec, allocation: Allocation, threads: int) -> dict[str, str]:
    # The worker numbers the cards that it sees itself.
    seen = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = (seen.split(",")[gpu].strip() if seen else str(gpu) for gpu in allocation.gpus)
    return {
        **dict.fromkeys(_THREADS, str(threads)),
        "CUDA_VISIBLE_DEVICES": ",".join(cards),
        "NORMLAB_PARAMETERS": json.dumps(spec.script.parameters),
        "NORMLAB_SEED": str(spec.seeds[0]),
        "NORMLAB_OUTPUT_DIR": str(space.output),
        "NORMLAB_SPOOL_DIR": str(space.spool),
        **({"NORMLAB_DATASET_DIR": str(space.dataset)} if spec.script.dataset else {}),
    }


def peer_variables(node: NodeOrders) -> dict[str, str]:
    return {"GLOO_SOCKET_IFNAME": node.interface, "NCCL_SOCKET_IFNAME": f"={node.interface}"}


def under_torchrun(spec: ScriptSpec, node: NodeOrders, command: list[str]) -> list[str]:
    launcher = Path(__file__).resolve().with_name("torchrun.py")
    return [
        *("python", str(launcher)),
        *(node.store_host, str(node.store_port), str(node.rank), f"--nnodes={spec.resources.nodes}"),
        *(
            f"--nproc-per-node={max(spec.resources.gpus, 1)}",
            "--rdzv-conf=timeout=1800",
            "--no-python",
            *command,
        ),
    ]
