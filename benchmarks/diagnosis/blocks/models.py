"""Small residual networks over sequences, their data and a plain loop. Nothing here uses normlab."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.fashion_mnist import train_split

WIDTH, STEPS, BATCH_SIZE = 24, 80, 32
SPLIT_SIZES = (STEPS * BATCH_SIZE, 512, 512)
_LETTERS = " abcdefghijklmnopqrstuvwxyz"


@dataclass(frozen=True)
class Recipe:
    task: str
    """`classes`, `quantity`, `padded` (classes, from sequences of several lengths) or `text`."""
    mixer: str
    """`mlp`, `gated`, `convolution` or `attention`."""
    norm: str
    seed: int
    lr: float
    dropout: float
    deploy: str | None
    fault: str = ""
    strength: float = 0


class Rms(nn.Module):
    def __init__(self, eps: float, *, upcasts: bool) -> None:
        super().__init__()
        self.gain, self.eps, self.upcasts = nn.Parameter(torch.ones(WIDTH)), eps, upcasts

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float() if self.upcasts else x
        return self.gain * (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


class OverTime(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT


class EachStep(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1)).view_as(x)


class OverBatch(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.batch_norm(x, None, None, training=True)


class Centre(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.average.lerp_(x.detach().mean((0, 1)), 0.2)
        return x - (x.mean((0, 1)) if self.training else self.average)


class Drop(nn.Module):
    def __init__(self, rate: float, *, rescales: bool) -> None:
        super().__init__()
        self.rate, self.scale = rate, 1 / (1 - rate) if rescales else 1

    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand_like(x) >= self.rate) * self.scale if self.training else x


def norm_of(recipe: Recipe) -> nn.Module:
    match recipe.fault or recipe.norm:
        case "squares overflow" | "eps rounds to 0":
            return Rms(1e-14, upcasts=False)
        case "eps too large":
            return nn.LayerNorm(WIDTH, recipe.strength)
        case "groups too small":
            return EachStep(WIDTH // int(recipe.strength), WIDTH)
        case "norm over time" | "padding counted":
            return OverTime(int(recipe.strength), WIDTH)
    return {
        "layer": lambda: nn.LayerNorm(WIDTH, 1e-12),
        "rms": lambda: nn.RMSNorm(WIDTH, 1e-12),
        "own rms": lambda: Rms(1e-12, upcasts=True),
        "group": lambda: EachStep(2, WIDTH, 1e-12),
    }[recipe.norm]()


class Block(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.norm, self.dropout = recipe, norm_of(recipe), nn.Dropout(recipe.dropout)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        if recipe.mixer == "attention":
            self.mixer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, recipe.dropout, batch_first=True)
        elif recipe.mixer != "mlp":
            self.mixer = nn.Linear(WIDTH * (3 if recipe.mixer == "convolution" else 1), WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        recipe, h, length = self.recipe, self.norm(x), x.shape[1]
        if recipe.mixer == "attention":
            steps = torch.arange(length).to(h.dtype)
            bias = (
                -recipe.strength * (steps[:, None] - steps).abs()
                if recipe.fault == "attention bias"
                else None
            )
            h = self.mixer(h, steps[:, None] < steps if recipe.task == "text" else bias)
        elif recipe.mixer == "convolution":  # Over each step and the two before it.
            h = self.mixer(functional.pad(h, (0, 0, 2, 0)).unfold(1, 3, 1).flatten(2))
        elif recipe.mixer == "gated":
            h = h * self.mixer(h).sigmoid()
        branch = self.dropout(self.down(functional.gelu(self.up(h))))
        return x + branch * (recipe.strength if recipe.fault == "eval branch" and not self.training else 1)


class Network(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        torch.manual_seed(recipe.seed)
        self.recipe = recipe
        self.embed = nn.Embedding(len(_LETTERS), WIDTH) if recipe.task == "text" else nn.Linear(28, WIDTH)
        self.places = nn.Embedding(16, WIDTH)
        self.blocks, self.norm = nn.Sequential(Block(recipe), Block(recipe)), norm_of(recipe)
        self.centre = Centre() if recipe.fault == "stale buffer" else nn.Identity()
        is_unscaled = recipe.fault == "unscaled drop"
        self.head = nn.Sequential(
            OverBatch() if recipe.fault == "batch statistics" else nn.Identity(),
            *(nn.Linear(WIDTH, 96), nn.ReLU()),
            Drop(recipe.strength if is_unscaled else recipe.dropout, rescales=not is_unscaled),
            nn.Linear(96, {"text": len(_LETTERS), "quantity": 1}.get(recipe.task, 10)),
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.centre(self.norm(self.blocks(self.embed(x) + self.places(torch.arange(x.shape[1])) / 4)))
        if self.recipe.task == "text":
            return self.head(h)
        is_real = x.ne(0).any(2, keepdim=True)
        return self.head((h * is_real).sum(1) / is_real.sum(1))

    @torch.no_grad()
    def scale_stream(self, factor: float) -> None:
        """The norms undo it, so in float32 the function stays the same."""
        for layer in (self.embed, self.places, *(block.down for block in self.blocks)):
            for parameter in layer.parameters():
                parameter *= factor


@cache
def splits(task: str, folder: Path) -> list[tuple[Tensor, Tensor]]:
    """Training, validation and test samples: Python's own help as letters, or images as 7 bands."""
    count, random = sum(SPLIT_SIZES), torch.Generator().manual_seed(0)
    if task == "text":
        words = " ".join(" ".join(topics.values()).lower().split())
        letters = torch.tensor([_LETTERS.index(each) for each in words if each in _LETTERS][: 17 * count])
        runs = letters.view(count, 17)[torch.randperm(count, generator=random)]
        x, y = runs[:, :-1], runs[:, 1:]
    else:
        images, labels = (torch.tensor(each[:count]) for each in train_split(folder))
        x, y = functional.avg_pool2d(images / 128, (4, 1))[:, 0] + 0.1, labels.long()
        if task == "quantity":
            y = 4 * x.std((1, 2))[:, None]
        elif task == "padded":
            x = (
                functional.pad(x, (0, 0, 0, 5))
                * (torch.arange(12) < torch.randint(4, 8, (count, 1), generator=random))[..., None]
            )
    return list(zip(x.split(SPLIT_SIZES), y.split(SPLIT_SIZES), strict=True))


def trained(recipe: Recipe, x: Tensor, y: Tensor) -> Network:
    model = Network(recipe)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step, rows in enumerate(torch.randperm(len(x)).split(BATCH_SIZE)):
        lr = recipe.strength if recipe.fault == "collapse" else recipe.lr
        optimizer.param_groups[0]["lr"] = lr * (1 - step / STEPS)
        optimizer.zero_grad()
        outputs = model(x[rows])
        if recipe.task == "quantity":
            functional.mse_loss(outputs, y[rows]).backward()
        else:
            functional.cross_entropy(outputs.flatten(0, -2), y[rows].flatten()).backward()
        optimizer.step()
    if recipe.fault in ("squares overflow", "eps rounds to 0", "stream overflows"):
        model.scale_stream(recipe.strength)
    if recipe.fault == "stale buffer":
        model.centre.average += recipe.strength * torch.randn(WIDTH)
    return model.eval()


@torch.no_grad()
def score(model: nn.Module, x: Tensor, y: Tensor, batch_size: int, dtype: torch.dtype) -> float:
    """Accuracy or R², and at least 0."""
    x = x.to(dtype) if x.is_floating_point() else x
    outputs = torch.cat([model(part) for part in x.split(batch_size)]).float()
    if y.is_floating_point():
        return float((1 - (outputs - y).square().mean() / y.var()).nan_to_num(0).clamp(min=0))
    return float((outputs.argmax(-1) == y).float().mean())
