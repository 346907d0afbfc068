"""Small files of text, signals and a series."""

import numpy as np


def write_sequences(folder):
    random = np.random.default_rng(0)
    words = ["ROMEO:", "JULIET:", "night", "and", "day", "the", "rose\n"]
    (folder / "plays.txt").write_text(" ".join(random.choice(words, 2000)))

    (folder / "GunPoint").mkdir()
    for split in ("TRAIN", "TEST"):
        rows = [random.normal(row % 2, 1, random.integers(12, 17)).round(2) for row in range(60)]
        lines = [f"{','.join(map(str, values))}:{'ab'[row % 2]}" for row, values in enumerate(rows)]
        header = ["@univariate true", "@equalLength false", "@classLabel true a b", "@data"]
        (folder / f"GunPoint/GunPoint_{split}.ts").write_text("\n".join(header + lines))

    hours = np.arange(1000)
    demand = 50 + 10 * np.sin(hours * np.pi / 12) + random.normal(size=len(hours))
    times = np.datetime64("2024-01-01T00:00") + hours.astype("timedelta64[h]")
    lines = [f"{time},{value:.1f}" for time, value in zip(times, demand, strict=True)]
    (folder / "load.csv").write_text("\n".join(["time,demand", *lines]))
