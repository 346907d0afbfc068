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


def imbalanced_table(rows=2000):
    """The label `verdict` is Fraud in one row of 16, and that class sorts first."""
    random = np.random.default_rng(0)
    lines = ["amount,hour,verdict"]
    for row in range(rows):
        is_fraud = row % 16 == 0
        amount, hour = random.normal(is_fraud, 1, 2)
        lines.append(f"{amount:.3f},{hour:.3f},{'Fraud' if is_fraud else 'OK'}")
    return "\n".join(lines)


def loan_table(count, seed, label="default"):
    """As a spreadsheet writes it. The label `default` is rarely yes, and any other is a quantity."""
    random = np.random.default_rng(seed)
    cities = ["Oslo", "Lima", "São Paulo"]
    lines = [f"id,income,share,city,joined,{label}"]
    for row in range(count):
        income, share, city = random.uniform(1000, 9000), random.integers(100), random.integers(3)
        risk = share / 30 - income / 2500 + city / 2 + random.normal(0, 0.4)
        value = ("yes" if risk > 1.8 else "no") if label == "default" else f"{5000 + 1000 * risk:.2f}"
        joined = f"{random.integers(1, 29):02}/{random.integers(1, 13):02}/2023"
        lines.append(f'L{seed}-{row},"${income:,.2f}",{share}%,{cities[city]},{joined},{value}')
    return "\n".join(lines) + "\n"
