"""Prints what this machine would train on. The exit status is 1 if a GPU or a kernel fails its check."""

import sys

import numba
import torch

from normlab_kernels import threading_layer
from normlab_workers.runtime.devices import check_device, find_devices, listed_gpus


def main() -> int:
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    layer = threading_layer()
    print(f"Numba {numba.__version__}, threading layer {layer}")
    if layer != "omp":
        print("  Only the omp layer shares PyTorch's threads. On Debian and Ubuntu, install libgomp1.")

    reports = [check_device(device) for device in find_devices("all")]
    for report in reports:
        check = "turned off by NORMLAB_WORKER_BACKEND" if report.backend == "reference" else "passed"
        if report.problem:
            check = f"FAILED: {report.problem}"
        print(f"{report.device} ({report.name}): back end {report.backend}, kernel check {check}")
    if not listed_gpus():
        reason = "this build of PyTorch has no CUDA" if torch.version.cuda is None else "PyTorch finds none"
        print(f"No GPU: {reason}.")
    left_out = {str(gpu) for gpu in listed_gpus()} - {report.device for report in reports}
    for gpu in sorted(left_out):
        print(f"{gpu}: left out, because PyTorch cannot compute on it. The warning above says why.")
    return int(bool(left_out) or any(report.problem for report in reports))


if __name__ == "__main__":
    sys.exit(main())
