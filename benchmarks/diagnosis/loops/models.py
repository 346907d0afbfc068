"""The models, their data and their plain training loop. Nothing here uses normlab."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.fashion_mnist import train_split

SCRATCH = ("mlp", "convnet", "segmenter", "regressor")
PRETRAINED = ("timm/resnet18.a1_in1k", "microsoft/resnet-50")
# Of Fashion-MNIST's classes: tops, trousers and dresses, shoes, bags. 0 is the background.
_GARMENT_KINDS = torch.tensor([1, 2, 1, 2, 1, 3, 1, 3, 4, 3])


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the trained weights."""

    model: str
    seed: int
    steps: int
    batch_size: int
    lr: float
    momentum: float = 0.1
    dropout: float = 0
    dropout_ignores_eval: bool = False
    shares_a_norm: bool = False
    tracks_statistics: bool = True
    frozen: bool = False
    flips: bool = False
    order: str = "shuffled"
    """Or `by_class`, or `two_kinds`, in which every other batch is `other_kind` times as bright."""
    other_kind: float = 1


class Blocks(nn.Module):
    """Three layers of one width, each with a norm and a ReLU, and a head."""

    def __init__(self, recipe: Recipe, layers: list[nn.Module], width: int, head: nn.Module) -> None:
        super().__init__()
        kind = nn.BatchNorm2d if isinstance(layers[-1], nn.Conv2d) else nn.BatchNorm1d
        norms = [
            kind(width, momentum=recipe.momentum, track_running_stats=recipe.tracks_statistics)
            for _ in layers
        ]
        self.layers, self.head, self.recipe = nn.ModuleList(layers), head, recipe
        self.norms = nn.ModuleList([*norms[:2], norms[1]] if recipe.shares_a_norm else norms)
        self.dropout = nn.Dropout(0 if recipe.dropout_ignores_eval else recipe.dropout)

    def forward(self, x: Tensor) -> Tensor:
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(self.dropout(layer(x))).relu()
        return self.head(
            functional.dropout(x, self.recipe.dropout) if self.recipe.dropout_ignores_eval else x
        )


class Pretrained(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.frozen = recipe.frozen
        if recipe.model.startswith("timm/"):
            import timm

            self.network = timm.create_model(f"hf-hub:{recipe.model}", pretrained=True, num_classes=10)
        else:
            from transformers import AutoModelForImageClassification as Auto
            from transformers import logging

            logging.set_verbosity_error()
            logging.disable_progress_bar()
            self.network = Auto.from_pretrained(recipe.model, num_labels=10, ignore_mismatched_sizes=True)

    def train(self, mode: bool = True) -> "Pretrained":
        super().train(mode)
        self.network.train(mode and not self.frozen)
        return self

    def forward(self, x: Tensor) -> Tensor:
        output = self.network(
            functional.interpolate((x - 0.45) / 0.225, 32, mode="bilinear").expand(-1, 3, -1, -1)
        )
        return getattr(output, "logits", output)


def build(recipe: Recipe) -> nn.Module:
    torch.manual_seed(recipe.seed)
    if recipe.model in PRETRAINED:
        return Pretrained(recipe).to(memory_format=torch.channels_last)
    if recipe.model == "convnet":
        convolutions = [nn.Conv2d(1, 12, 4, 2, 1), nn.Conv2d(12, 12, 4, 2, 1), nn.Conv2d(12, 12, 3, 1, 1)]
        return Blocks(recipe, [*convolutions], 12, nn.Sequential(nn.Flatten(), nn.Linear(12 * 49, 10)))
    if recipe.model == "segmenter":
        wide = [nn.Conv2d(12, 12, 3, padding=dilation, dilation=dilation) for dilation in (2, 4)]
        return Blocks(recipe, [nn.Conv2d(1, 12, 4, 2, 1), *wide], 12, nn.Conv2d(12, 5, 3, padding=1))
    inputs, outputs = (784, 10) if recipe.model == "mlp" else (392, 1)
    first = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64))
    return Blocks(recipe, [first, nn.Linear(64, 64), nn.Linear(64, 64)], 64, nn.Linear(64, outputs))


@dataclass(frozen=True)
class Data:
    x: Tensor
    y: Tensor
    classes: Tensor

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Data":
        return Data(change(self.x), self.y, self.classes)


@cache
def splits(model: str, folder: Path) -> tuple[Data, ...]:
    """Training, validation and test images. The regressor tells a garment's lower half from its upper one."""
    images, labels = (torch.tensor(each[:12_000]) for each in train_split(folder))
    x, y = images / 255, labels.long()
    if model == "segmenter":
        y = (functional.avg_pool2d(x, 2)[:, 0] > 0.1) * _GARMENT_KINDS[y].view(-1, 1, 1)
    elif model == "regressor":
        x, y = x[:, :, :14], 5 * x[:, :, 14:].mean((1, 2, 3))[:, None]
    sizes = [8000, 1000, 1000] if model in PRETRAINED else [8000, 2000, 2000]
    parts = (each[: sum(sizes)].split(sizes) for each in (x, y, labels))
    return tuple(Data(*part) for part in zip(*parts, strict=True))


class Flipping(TensorDataset):
    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        x, y = super().__getitem__(index)
        return (x.flip(-1), y.flip(-1) if y.dim() == 2 else y) if torch.rand(()) < 0.5 else (x, y)


def train_loader(recipe: Recipe, data: Data) -> DataLoader:
    x, y, size = data.x, data.y, recipe.batch_size
    if recipe.order == "two_kinds":
        is_other = (torch.arange(len(x)) // size % 2).view(-1, 1, 1, 1).bool()
        return DataLoader(TensorDataset(torch.where(is_other, x * recipe.other_kind, x), y), size)
    if recipe.order == "by_class":
        batches = data.classes.argsort(stable=True).view(-1, size)
        mixed = batches[torch.randperm(len(batches), generator=torch.Generator().manual_seed(recipe.seed))]
        return DataLoader(TensorDataset(x, y), batch_sampler=mixed.tolist())
    return DataLoader((Flipping if recipe.flips else TensorDataset)(x, y), size, shuffle=True, drop_last=True)


def train(recipe: Recipe, data: Data) -> dict[str, dict[str, Tensor]]:
    """The state at the start, after a tenth of the steps, and at the end."""
    model, loader = build(recipe).train(), train_loader(recipe, data)
    optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.steps)
    loss = functional.mse_loss if recipe.model == "regressor" else functional.cross_entropy
    batches = (batch for _ in range(recipe.steps) for batch in loader)
    states = {}
    for step, (x, y) in zip(range(recipe.steps), batches, strict=False):
        if step in (0, recipe.steps // 10):
            states["early" if step else "initial"] = copy.deepcopy(dict(model.named_buffers()))
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
        schedule.step()
    return states | {"final": model.state_dict()}


@torch.no_grad()
def score(model: nn.Module, data: Data, batch_size: int) -> float:
    """Accuracy, mean IoU or R², in the mode that the model is in, and at least 0."""
    count = len(data.x) // batch_size * batch_size
    outputs, y = torch.cat([model(x) for x in data.x[:count].split(batch_size)]), data.y[:count]
    if not outputs.isfinite().all():
        return 0
    if y.is_floating_point():
        return max(1 - float((outputs - y).square().mean() / y.var()), 0)
    guesses = outputs.argmax(1)
    if y.dim() == 1:
        return float((guesses == y).float().mean())
    return (
        sum(float(((guesses == c) & (y == c)).sum() / ((guesses == c) | (y == c)).sum()) for c in range(5))
        / 5
    )
