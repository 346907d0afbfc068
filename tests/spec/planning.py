"""Plans specs against made-up datasets."""

import pytest

from normlab.errors import Invalid, NotFound
from normlab.limits import Limits
from normlab.spec import DataFacts, plan_experiment, read_document

DATASETS = {
    "digits": DataFacts(shape=(1, 8, 8), features=(1, 8, 8), classes=10, train_rows=1257),
    "cifar": DataFacts(shape=(3, 32, 32), features=(3, 32, 32), classes=10, train_rows=50_000),
    "table": DataFacts(shape=(4,), features=(6,), classes=3, train_rows=100),
    "prices": DataFacts(shape=(4,), features=(6,), classes=0, train_rows=100, task="regression"),
    "frauds": DataFacts(
        shape=(4,),
        features=(6,),
        classes=2,
        train_rows=700,
        class_names=("Fraud", "OK"),
        class_counts=(35, 965),
    ),
}


def find_dataset(name):
    if name not in DATASETS:
        raise NotFound(f"There is no dataset {name}.")
    return DATASETS[name]


def plan(limits=None, **fields):
    document = {"dataset": "digits", "network": {"preset": {"type": "mlp"}}, **fields}
    return plan_experiment(document, find_dataset, limits or Limits())


def plan_text(text):
    content = text if isinstance(text, bytes) else text.encode()
    return plan_experiment(read_document(content, Limits()), find_dataset, Limits())


def faults(**fields):
    with pytest.raises(Invalid) as refusal:
        plan(**fields)
    return refusal.value.faults


def layers(*first):
    """A network of these layers and a classifier."""
    return {"layers": [*first, "flatten", "linear"]}


def mlp(**norm):
    return {"preset": "mlp", "norm": norm}
