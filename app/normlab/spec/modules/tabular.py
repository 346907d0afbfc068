"""The parts of the MLP for tables: embeddings of numbers, and an ensemble that shares its weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

MOST_EXPONENT = 15.0


class NumberEmbedding(nn.Module):
    """Appends learned, piecewise linear functions of each number (Gorishniy et al., 2022).

    The pieces hold equal shares of a normal distribution, and so of the rows after the input norm `quantile`.
    """

    numbers: Tensor
    slopes: Tensor
    offsets: Tensor

    def __init__(self, numbers: Sequence[int], pieces: int, size: int) -> None:
        super().__init__()
        edges = torch.special.ndtri(torch.linspace(0, 1, pieces + 1).clamp(0.005, 0.995))
        self.register_buffer("numbers", torch.tensor(numbers), persistent=False)
        self.register_buffer("slopes", 1 / edges.diff(), persistent=False)
        self.register_buffer("offsets", -edges[:-1] / edges.diff() - 0.5, persistent=False)
        self.weight = nn.Parameter(torch.zeros(len(numbers), pieces, size))

    def forward(self, x: Tensor) -> Tensor:
        numbers = x.index_select(1, self.numbers).T[:, :, None]
        ramps = self.offsets.addcmul(numbers, self.slopes).clamp(-0.5, 0.5)
        return torch.cat([x, ramps.bmm(self.weight).transpose(0, 1).flatten(1)], 1)


class ToMembers(nn.Module):
    """Members differ in how they scale each feature, starting from random signs (Gorishniy et al., 2025).

    In training the rows take turns among them, so a step costs what one network's does. In eval mode each row
    goes to them all.
    """

    def __init__(self, members: int, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(2.0 * torch.randint(2, (members, features)) - 1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return (x[:, None] * self.weight).flatten(0, 1)
        return x * self.weight.repeat(math.ceil(len(x) / len(self.weight)), 1)[: len(x)]


class FromMembers(nn.Module):
    """Takes every member's outputs side by side. A row gets its own member's, or in eval mode their mean."""

    def __init__(self, members: int) -> None:
        super().__init__()
        self.members = members

    def forward(self, x: Tensor) -> Tensor:
        outputs = torch.unflatten(x, 1, (self.members, -1))
        if not self.training:
            return torch.unflatten(outputs, 0, (-1, self.members)).diagonal(dim1=1, dim2=2).mean(2)
        rows = torch.arange(len(x), device=x.device)
        return outputs[rows, rows % self.members]


class LogLink(nn.Module):
    """Makes the prediction the mean times exp(x), and gives it in standard deviations from the mean.

    The loss stays that of the quantity itself. A model of its logarithm would predict too little on average.
    """

    def __init__(self, spread: float) -> None:
        super().__init__()
        self.spread = spread
        """The standard deviation, as a share of the mean."""

    def forward(self, x: Tensor) -> Tensor:
        return (x.float().clamp(max=MOST_EXPONENT).exp() - 1) / self.spread
