"""How often the verdict declares equally good variants different, by simulation.

    python -m benchmarks.verdicts

A simulated run gets a sample right if the sum of a few normal effects is high enough: the sample's own ease,
its ease for this variant, the luck of the run's seed, and noise. The table also has the rate of `lead`, which
looks only at the seeds of the first two, and how often a variant that is really worse is found out.
"""

import argparse
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from scipy.special import ndtri

from normlab.metrics import ACCURACY
from normlab.records import Jackknife
from normlab.summary import Summary, summarize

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
        ease, groups = random.normal(size=self.samples), np.arange(self.samples) % GROUPS
        kept, runs = self.samples - np.bincount(groups), []
        for condition, variant, rate in np.ndindex(self.conditions, self.variants, self.rates):
            luck = self.seed_luck * (5 if variant < self.erratic else 1)
            accuracy = self.accuracy - handicap * (variant == self.variants - 1)
            level = ndtri(accuracy) * np.linalg.norm([1, self.taste, self.noise, luck])
            own = level + ease + random.normal(0, self.taste, self.samples)
            for seed in range(self.seeds):
                hits = own + random.normal(0, luck) + random.normal(0, self.noise, self.samples) > 0
                left_out = (hits.sum() - np.bincount(groups, hits)) / kept
                parameters = {"batch_size": condition, "norm": variant, "lr": rate}
                jackknife = Jackknife(samples=self.samples, scores=left_out.tolist())
                runs.append(_run(len(runs), parameters, seed, float(hits.mean()), jackknife))
        return summarize(runs)


def _run(run_id: int, parameters: dict, seed: int, score: float, jackknife: Jackknife) -> SimpleNamespace:
    unknown = dict.fromkeys(
        ["point", "tuned", "val_accuracy", "test_accuracy", "test_score", "results", "health"]
    )
    known = {"parameters": parameters, "seed": seed, "score": score, "jackknife": jackknife}
    return SimpleNamespace(id=run_id, status="succeeded", metric=ACCURACY, **known, **unknown)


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
    "9 variants of which 2 are erratic, 3 seeds, 2,000 samples": World(9, 3, 2000, erratic=2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    print(
        "| Equally good variants | Declared different | By `lead` | One that is 5 points worse is found out |"
    )
    print("| --- | --- | --- | --- |")
    for name, world in WORLDS.items():
        random = np.random.default_rng(0)
        equal = [world.summary(random) for _ in range(repeats)]
        unequal = [world.summary(random, handicap=0.05) for _ in range(repeats // 5)]
        rates = [
            np.mean([finds_a_difference(each) for each in equal]),
            np.mean([each.lead.within_noise is False for each in equal]),
        ]
        found = np.mean(
            [
                rival.standing == "behind"
                for each in unequal
                for comparison in each.comparisons
                for rival in comparison.contenders
                if each.items[rival.item].parameters["norm"] == world.variants - 1
            ]
        )
        print(f"| {name} | {rates[0]:.1%} | {rates[1]:.1%} | {found:.0%} |", flush=True)


if __name__ == "__main__":
    main()
