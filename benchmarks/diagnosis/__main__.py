"""python -m benchmarks.diagnosis {tuning,held-out,overhead} [--loops | --blocks]

Each run is trained once, and its measurements are kept in the scratch folder. So after a change to the rules
only new patches are trained; after a change to the probes or to training, empty the folder.

With --loops, the models are trained in plain PyTorch loops, and given to `normlab.diagnose`. So are
those of --blocks, which have no running statistics and are trained anew each time.

Once a held-out result has led to a change of the rules, measure again with a new --seed.
"""

import argparse
import tempfile
from pathlib import Path

from rich.progress import track

from benchmarks.diagnosis.cases import cases
from benchmarks.diagnosis.runs import Lab
from benchmarks.diagnosis.scoring import judge, report
from benchmarks.fashion_mnist import DEBIAN_FOLDER


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=["tuning", "held-out", "overhead"])
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir()) / "normlab-diagnosis")
    parser.add_argument(
        "--fashion-mnist", type=Path, default=DEBIAN_FOLDER, help="the folder of its IDX files"
    )
    parser.add_argument("--seed", type=int, default=1, help="another one draws other models and faults")
    parser.add_argument("--loops", action="store_true", help="plain loops in place of the service's runs")
    parser.add_argument("--blocks", action="store_true", help="models without running statistics")
    parser.add_argument("--no-reruns", action="store_true", help="do not train the patched specs")
    parser.add_argument("--seconds", type=float, default=60, help="the length of each run for overhead")
    arguments = parser.parse_args()
    if not arguments.fashion_mnist.is_dir():
        parser.error(
            f"{arguments.fashion_mnist} is no folder: install dataset-fashion-mnist, or name another"
        )
    lab, rerun = Lab(arguments.scratch, arguments.fashion_mnist), not arguments.no_reruns
    if arguments.blocks:
        from benchmarks.diagnosis.blocks import judging

        if arguments.part == "overhead":
            parser.error("--blocks has the parts tuning and held-out")
        lines = judging.report(arguments.part, arguments.seed, arguments.fashion_mnist)
    elif arguments.loops and arguments.part == "overhead":
        from benchmarks.diagnosis.loops.overhead import forward_passes

        lines = forward_passes()
    elif arguments.loops:
        from benchmarks.diagnosis.loops.judging import Bench

        lines = Bench(arguments.scratch, arguments.fashion_mnist).report(arguments.part, arguments.seed)
    elif arguments.part == "overhead":
        from benchmarks.diagnosis.overhead import overhead

        lines = overhead(lab, arguments.seconds)
    else:
        planted = list(cases(arguments.part, arguments.seed))
        verdicts = [judge(lab, case, rerun) for case in track(planted, "Training")]
        lines = report(verdicts, rerun)
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
