"""Ordinary specs: each network on each dataset, with settings drawn from what people really use."""

from random import Random
from typing import Literal

from benchmarks.diagnosis.data import SPLIT_SIZES
from normlab.spec import Document

Part = Literal["tuning", "held-out"]

_TUNING_SETUPS = [
    *(("digits", net) for net in ("mlp", "strided", "convnet", "resnet")),
    *(("fashion", net) for net in ("mlp", "strided")),
    ("table", "mlp"),
]
SETUPS = {
    "tuning": _TUNING_SETUPS,
    "held-out": [*_TUNING_SETUPS, ("fashion", "convnet"), ("fashion", "resnet")],
}

_BATCH_NORMS: list[Document] = [
    {"type": "batch_norm"},
    {"type": "batch_norm"},
    {"type": "batch_norm", "momentum": 0.05},
    {"type": "batch_norm", "momentum": 0.2},
    {"type": "batch_norm", "ghost_batch_size": 16},
    {"type": "batch_norm", "bessel": "none", "eps": 1e-3},
]
_OTHER_NORMS: list[Document] = [
    {"type": "online_batch_norm"},
    {"type": "online_batch_norm"},
    {"type": "online_batch_norm", "momentum": 0.005},
    {"type": "group_norm", "groups": 2},
    {"type": "layer_norm"},
]
_OPTIMIZERS: list[Document] = [
    {"type": "sgd", "lr": 0.02},
    {"type": "sgd", "lr": 0.05},
    {"type": "sgd", "lr": 0.05, "weight_decay": 5e-4},
    {"type": "adamw", "lr": 0.003},
]


def healthy_spec(part: Part, data: str, net: str, random: Random, any_norm: bool) -> Document:
    if part == "tuning":
        batch_size = random.choice([16, 32, 64, 128])
        steps = random.choice([150, 200] if net == "resnet" or batch_size > 64 else [150, 200, 300])
    else:
        costly = net == "resnet" or (data, net) == ("fashion", "convnet")
        batch_size = random.choice([16, 32] if costly else [16, 32, 48, 96])
        steps = random.choice([120, 140] if costly or batch_size > 64 else [120, 180, 240])
    return {
        "dataset": f"{data}-plain",
        "network": {
            "norm": random.choice(_OTHER_NORMS if any_norm else _BATCH_NORMS),
            **_network(net, data, random),
        },
        "training": {
            "steps": steps,
            "batch_size": batch_size,
            "optimizer": random.choice(_OPTIMIZERS),
            "schedule": random.choice(["cosine", "cosine", "constant"]),
        },
        "seeds": [random.randrange(10**6)],
    }


def train_rows(document: Document) -> int:
    return SPLIT_SIZES[document["dataset"].partition("-")[0]][0]


def _network(net: str, data: str, random: Random) -> Document:
    if net == "mlp":
        widths = random.choice([[64, 64], [32, 32, 32], [96, 48]])
        block = [layer for width in widths for layer in _block({"type": "linear", "features": width})]
        return {"layers": [{"type": "flatten"}] * (data != "table") + [*block, {"type": "linear"}]}
    if net == "strided":
        convs = [{"type": "conv", "channels": channels, "stride": 2} for channels in (8, 16)]
        return {"layers": [*_block(convs[0]), *_block(convs[1]), {"type": "flatten"}, {"type": "linear"}]}
    if net == "convnet":
        return {"preset": {"type": "convnet", "channels": [8, 16], "hidden_channels": [32]}}
    return {"preset": {"type": "resnet", "depth": 8, "width": 4 if data == "fashion" else 8}}


def _block(layer: Document) -> list[Document]:
    return [layer, {"type": "norm"}, {"type": "relu"}]
