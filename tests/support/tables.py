"""Small tables as CSV text, one for each kind of task."""

import numpy as np


def price_table(rows=600):
    """The label `price` is a quantity far from 0 and from 1."""
    random = np.random.default_rng(0)
    lines = ["area,district,price"]
    for area, district in zip(random.uniform(30, 200, rows), random.integers(3, size=rows), strict=True):
        price = 2500 * area + 40_000 * district + random.normal(0, 10_000)
        lines.append(f"{area:.1f},{['north', 'south', 'centre'][district]},{price:.2f}")
    return "\n".join(lines)


def lopsided_table(rows=2000):
    """The label `verdict` is Fraud in one row of 16, and that class sorts first."""
    random = np.random.default_rng(0)
    lines = ["amount,hour,verdict"]
    for row in range(rows):
        is_fraud = row % 16 == 0
        amount, hour = random.normal(is_fraud, 1, 2)
        lines.append(f"{amount:.3f},{hour:.3f},{'Fraud' if is_fraud else 'OK'}")
    return "\n".join(lines)
