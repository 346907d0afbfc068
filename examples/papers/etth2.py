"""Lays out ETTh2 as Zeng et al. (2023) use it: python etth2.py ETTh2.csv etth2-long.csv

Each of its seven columns becomes a series, standardized by its first 12 months. Two times 4 months follow.
"""

import csv
import sys
from pathlib import Path

import numpy as np

MONTH = 30 * 24
SPLITS = ["train"] * 12 * MONTH + ["val"] * 4 * MONTH + ["test"] * 4 * MONTH

header, *rows = csv.reader(Path(sys.argv[1]).read_text().splitlines())
rows = rows[: len(SPLITS)]
with Path(sys.argv[2]).open("w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["date", "series", "value", "split"])
    for index, name in enumerate(header[1:], 1):
        values = np.array([float(row[index]) for row in rows])
        values = (values - values[: 12 * MONTH].mean()) / values[: 12 * MONTH].std()
        writer.writerows(
            [row[0], name, value, split] for row, value, split in zip(rows, values, SPLITS, strict=True)
        )
