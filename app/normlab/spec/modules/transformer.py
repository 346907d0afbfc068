"""A transformer's parts. Between them a batch is N×width×L, and inside the encoder a row for each token."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.spec.modules.masks import TakesMask
from normlab_kernels import BatchNorm1d, LayerNorm, RMSNorm

# GPT-2's.
INITIAL_STD = 0.02


class Rows(NamedTuple):
    """How the rows of tokens make up the batch."""

    samples: int
    length: int
    mask: Tensor | None


class TokenEmbedding(nn.Module):
    def __init__(self, vocabulary: int, width: int, context: int, init: str) -> None:
        super().__init__()
        std = INITIAL_STD if init == "gpt2" else 1
        self.tokens = nn.Parameter(std * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(std * torch.randn(context, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return (functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]).mT


class TokenHead(nn.Linear):
    """Gives N×L×vocabulary."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INITIAL_STD)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.mT)


class Attention(nn.Module):
    def __init__(
        self, width: int, heads: int, causal: bool, queries: nn.Sequential, keys: nn.Sequential
    ) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.query_norm, self.key_norm = queries, keys
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        shape = rows.samples, rows.length, self.heads, x.shape[1] // self.heads
        query, key, value = self.qkv(x).view(*shape[:2], 3, *shape[2:]).unbind(2)
        if self.query_norm:
            real = None if rows.mask is None else rows.mask[:, :, None].expand(shape[:3])
            query = _normalize(self.query_norm, query.flatten(0, 2), real).view(shape)
            key = _normalize(self.key_norm, key.flatten(0, 2), real).view(shape)
        attended = functional.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=None if rows.mask is None else rows.mask[:, None, None],
            is_causal=self.causal,
        )
        y: Tensor = self.out(attended.transpose(1, 2).reshape(x.shape))
        return y


class Sublayer(nn.Module):
    """Attention or the MLP, with its norms. The encoder applies `pre` and `post`, which take in an add."""

    def __init__(
        self, pre: nn.Sequential, body: nn.Sequential, output: nn.Sequential, post: nn.Sequential
    ) -> None:
        super().__init__()
        self.pre, self.body, self.output, self.post = pre, body, output, post

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        for layer in self.body:
            x = layer(x, rows) if isinstance(layer, Attention) else layer(x)
        return _normalize(self.output, x, rows.mask)


class Encoder(TakesMask):
    def __init__(self, layers: nn.Sequential, final: nn.Sequential, init: str, adds_positions: bool) -> None:
        super().__init__()
        self.layers, self.final, self.adds_positions = layers, final, adds_positions
        for sublayer in layers:
            first, last = (each for each in sublayer.modules() if isinstance(each, nn.Linear))
            if init == "gpt2":
                nn.init.normal_(first.weight, std=INITIAL_STD)
                nn.init.normal_(last.weight, std=INITIAL_STD / math.sqrt(len(layers)))
            else:
                nn.init.xavier_uniform_(first.weight)
                nn.init.xavier_uniform_(last.weight)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        samples, width, length = x.shape
        tokens = x.mT + _sinusoids(length, width, x) if self.adds_positions else x.mT
        rows, stream, branch = Rows(samples, length, mask), tokens.reshape(samples * length, width), None
        for sublayer in self.layers:
            assert isinstance(sublayer, Sublayer)
            normalized, stream = _add_and_norm(sublayer.pre, branch, stream, mask)
            branch = sublayer(normalized, rows)
            if sublayer.post:
                stream, branch = _add_and_norm(sublayer.post, branch, stream, mask)[0], None
        return _add_and_norm(self.final, branch, stream, mask)[0].view(samples, length, width).mT


def _add_and_norm(
    slot: nn.Sequential, branch: Tensor | None, stream: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """norm(branch + stream) and branch + stream. The fused call would pass by the diagnosis's hooks."""
    if branch is not None:
        for norm in slot:
            if isinstance(norm, LayerNorm | RMSNorm) and not (norm._forward_pre_hooks or norm._forward_hooks):
                return norm.add_and_norm(branch, stream)
        stream = branch + stream
    return _normalize(slot, stream, mask), stream


def _normalize(slot: nn.Sequential, x: Tensor, mask: Tensor | None) -> Tensor:
    """A slot holds one norm or none. Only batch norm looks beyond a token, and so needs the mask."""
    for norm in slot:
        x = norm(x, mask=mask.flatten()) if mask is not None and isinstance(norm, BatchNorm1d) else norm(x)
    return x


def _sinusoids(length: int, width: int, like: Tensor) -> Tensor:
    """Vaswani et al.'s positions, which go on for any length."""
    channels = torch.arange(width, device=like.device)
    angles = torch.arange(length, device=like.device)[:, None] * 10_000 ** (-2 * (channels // 2) / width)
    return (angles + channels % 2 * (math.pi / 2)).sin().to(like.dtype)
