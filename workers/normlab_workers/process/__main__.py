"""The process that does every kind of job."""

import argparse

from normlab_workers.jobs.export import export
from normlab_workers.jobs.follow import follow
from normlab_workers.jobs.predict import predict
from normlab_workers.jobs.train import train, train_stack
from normlab_workers.process.serving import serve
from normlab_workers.process.warm_up import WARM_UPS
from normlab_workers.runtime.devices import find_devices
from normlab_workers.runtime.memory import keep_freed_pages


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m normlab_workers.process", description=__doc__)
    parser.add_argument("--gpus", default="", help="device indices, such as 0,1; or all")
    try:
        devices = find_devices(parser.parse_args().gpus)
    except ValueError as error:
        parser.error(str(error))

    keep_freed_pages()
    serve(
        {"train": train, "follow": follow, "stack": train_stack, "predict": predict, "export": export},
        devices,
        WARM_UPS,
    )


if __name__ == "__main__":
    main()
