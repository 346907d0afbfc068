"""A tiny language model as people write their own, on a text whose next token follows from the last."""

import torch
from torch import nn
from torch.nn import functional

TOKENS, LENGTH, WIDTH, HEADS = 16, 8, 16, 2


class HandWrittenRms(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale


class Attention(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.qk_norm = nn.RMSNorm(WIDTH // HEADS, elementwise_affine=False) if qk_norm else nn.Identity()

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(self.qk_norm(q), self.qk_norm(k), v, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, qk_norm):
        super().__init__()
        self.norm1, self.attention = HandWrittenRms(WIDTH), Attention(qk_norm)
        self.norm2, self.mlp = HandWrittenRms(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self, qk_norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(Block(qk_norm), Block(qk_norm))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def text():
    """One target in five is noise."""
    tokens, noise = torch.randint(TOKENS, (2, 8, LENGTH))
    return tokens, torch.where(torch.rand(8, LENGTH) < 0.2, noise, (tokens + 1) % TOKENS)


def loss_of(model):
    tokens, targets = text()
    return functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


def train(model, run, steps, lr=0.01, before_step=lambda step: None):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for step in range(1, steps + 1):
        before_step(step)
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        if run is not None:
            run.log({"train/loss": loss}, step=step)
