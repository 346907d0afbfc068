"""The service beside its peers, all on loopback.

python -m venv /tmp/mlflow && /tmp/mlflow/bin/pip install mlflow
python -m benchmarks.service --mlflow /tmp/mlflow/bin/mlflow [starting queries latency growth sharing]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.service import queries, runs, starting

PARTS = {
    "starting": lambda scratch, options: starting.measure(scratch, options.mlflow, options.trials),
    "queries": lambda scratch, options: queries.measure(scratch, options.mlflow, options.trials),
    "latency": lambda scratch, options: runs.latency(scratch, options.trials),
    "growth": lambda scratch, _: runs.growth(scratch),
    "sharing": lambda scratch, _: runs.sharing(scratch),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all by default")
    parser.add_argument("--mlflow", type=Path, help="its program, for `starting` and `queries`")
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()
    parts = options.parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if options.mlflow is None and {"starting", "queries"} & set(parts):
        parser.error("`starting` and `queries` need --mlflow")
    for part in parts:
        with tempfile.TemporaryDirectory() as scratch:
            for line in PARTS[part](Path(scratch), options):
                print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
