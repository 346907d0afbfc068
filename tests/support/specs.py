"""Small specs on the built-in digits."""

MLP = [
    {"type": "flatten"},
    {"type": "linear", "features": 16},
    {"type": "norm", "name": "norm"},
    {"type": "relu"},
    {"type": "linear"},
]

# More steps than any test waits for.
ENDLESS = 10_000_000


def tiny_spec(steps=20, *, layers=MLP, training=None, **fields):
    return {
        "dataset": "digits",
        "network": {"layers": layers},
        "training": {"steps": steps, **(training or {})},
        **fields,
    }
