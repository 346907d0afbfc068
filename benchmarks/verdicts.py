"""How often the verdict declares equally good variants different, by simulation.

    python -m benchmarks.verdicts

A simulated run gets a sample right if the sum of a few normal effects is high enough: the sample's own ease,
its ease for this variant, the luck of the run's seed, and noise. On a small table, real nearest-centroid
classifiers are fitted instead, since the folds' shared training rows are what is being tested. The last
columns are how often a variant that is really worse is found out, and how often it is recommended all the
same, for being the simplest.
"""

import argparse
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from scipy.special import ndtri

from normlab.comparison import Summary, summarize
from normlab.records import Jackknife
from normlab.scores.metrics import ACCURACY

GROUPS = 32


@dataclass(frozen=True)
class World:
    variants: int
    seeds: int
    samples: int
    accuracy: float = 0.9
    taste: float = 0.3
    """How much the variants differ in which samples they find hard. The samples' own ease has 1."""
    noise: float = 0.3
    seed_luck: float = 0.03
    erratic: int = 0
    """So many variants have five times the luck of the seed."""
    conditions: int = 1
    rates: int = 1
    """Equally good learning rates, of which each variant is judged at its best."""

    def summary(self, random: np.random.Generator, handicap: float = 0.0) -> Summary:
        """`handicap` lowers the last variant's true accuracy."""
        ease, runs = random.normal(size=self.samples), []
        for condition, variant, rate in np.ndindex(self.conditions, self.variants, self.rates):
            luck = self.seed_luck * (5 if variant < self.erratic else 1)
            accuracy = self.accuracy - handicap * (variant == self.variants - 1)
            level = ndtri(accuracy) * np.linalg.norm([1, self.taste, self.noise, luck])
            own = level + ease + random.normal(0, self.taste, self.samples)
            for seed in range(self.seeds):
                hits = own + random.normal(0, luck) + random.normal(0, self.noise, self.samples) > 0
                point = {"batch_size": condition, "norm": _norm(variant, self.variants), "lr": rate}
                runs.append(_run(len(runs), point, seed, hits))
        return summarize(runs)


@dataclass(frozen=True)
class SmallTable:
    """Each variant sees features of its own, which say as much about the class as the others' do."""

    variants: int
    folds: int | None
    rows: int = 170
    val_rows: int = 30
    features: int = 8
    accuracy: float = 0.9
    seeds: int = 5

    def summary(self, random: np.random.Generator, handicap: float = 0.0) -> Summary:
        rows, runs = np.arange(self.rows), []
        labels = rows % 2 * 2 - 1
        for variant in range(self.variants):
            distance = ndtri(self.accuracy - handicap * (variant == self.variants - 1))
            x = (
                random.normal(size=(self.rows, self.features))
                + labels[:, None] * distance / self.features**0.5
            )
            for seed in range(self.seeds):
                validates = rows % self.folds == seed if self.folds else rows < self.val_rows
                direction = (x * labels[:, None])[~validates].mean(0) + random.normal(0, 0.05, self.features)
                hits = (x @ direction * labels > 0)[validates]
                runs.append(_run(len(runs), {"norm": _norm(variant, self.variants)}, seed, hits, self.folds))
        return summarize(runs)


def _norm(variant: int, variants: int) -> str:
    """The last one, which gets the handicap, is the simplest."""
    return "none" if variant == variants - 1 else f"norm_{variant}"


def _run(
    run_id: int, parameters: dict, seed: int, hits: np.ndarray, folds: int | None = None
) -> SimpleNamespace:
    groups = np.arange(len(hits)) % GROUPS
    left_out = (hits.sum() - np.bincount(groups, hits)) / (len(hits) - np.bincount(groups))
    unknown = [
        "point",
        "tuned",
        "val_accuracy",
        "test_accuracy",
        "test_score",
        "results",
        "health",
        "missing",
    ]
    return SimpleNamespace(
        id=run_id,
        status="succeeded",
        metric=ACCURACY,
        parameters=parameters,
        seed=seed,
        spec={"training": {"folds": folds}},
        score=float(hits.mean()),
        jackknife=Jackknife(samples=len(hits), scores=left_out.tolist()),
        **dict.fromkeys(unknown),
    )


def finds_a_difference(summary: Summary) -> bool:
    return any(
        each.standing == "behind" for comparison in summary.comparisons for each in comparison.contenders
    )


WORLDS = {
    "2 variants, 2 seeds, 270 samples": World(2, 2, 270),
    "2 variants, 3 seeds, 270 samples at 99%": World(2, 3, 270, accuracy=0.99),
    "2 variants, 3 seeds that hardly differ, 2,000 samples": World(2, 3, 2000, noise=0.05, seed_luck=0),
    "2 variants, 3 seeds that differ widely, 2,000 samples": World(2, 3, 2000, seed_luck=0.2),
    "2 variants, 10 seeds, 2,000 samples": World(2, 10, 2000),
    "3 variants at 2 batch sizes, 3 seeds, 2,000 samples": World(3, 3, 2000, conditions=2),
    "3 variants at 4 learning rates, 3 seeds, 270 samples": World(3, 3, 270, rates=4),
    "9 variants, 5 seeds, 270 samples": World(9, 5, 270),
    "9 variants, 5 seeds, 70 samples": World(9, 5, 70),
    "9 variants of which 2 are erratic, 3 seeds, 2,000 samples": World(9, 3, 2000, erratic=2),
    "2 variants, 5 seeds, 30 of 170 rows": SmallTable(2, None),
    "2 variants, 5 folds of 170 rows": SmallTable(2, 5),
    "8 variants, 5 folds of 170 rows": SmallTable(8, 5),
}


def _fate_of_the_worse(
    world: World | SmallTable, random: np.random.Generator, handicap: float, repeats: int
) -> tuple[float, float]:
    """How often it is found out, and how often it is recommended."""
    summaries = (world.summary(random, handicap) for _ in range(repeats))
    fates = [
        (contender.standing == "behind", contender is comparison.choice)
        for summary in summaries
        for comparison in summary.comparisons
        for contender in comparison.contenders
        if contender.label == "none"
    ]
    found_out, recommended = np.mean(fates, axis=0)
    return found_out, recommended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    print("| Variants | Equal, but declared different | 5 points worse | 15 points worse |")
    print("| --- | --- | --- | --- |")
    for name, world in WORLDS.items():
        random = np.random.default_rng(0)
        false = np.mean([finds_a_difference(world.summary(random)) for _ in range(repeats)])
        fates = [_fate_of_the_worse(world, random, handicap, repeats // 5) for handicap in (0.05, 0.15)]
        cells = [f"{found_out:.0%} behind, {recommended:.0%} recommended" for found_out, recommended in fates]
        print(f"| {name} | {false:.1%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
