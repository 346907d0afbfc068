"""The largest attention logit, from the arguments of the call that would hide it in a fused kernel."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Of one layer. Past this, the first samples stand for the batch, and evenly spaced queries for the sequence.
MOST_LOGITS = 2**22


def of_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """It takes the arguments of `scaled_dot_product_attention`. Masked logits do not count."""
    query, key = (each[(None,) * max(4 - each.dim(), 0)] for each in (query.detach(), key.detach()))
    (batch, *heads, length, width), keys = query.shape, key.shape[-2]
    samples = max(MOST_LOGITS // (math.prod(heads) * length * keys), 1)
    stride = math.ceil(math.prod(heads) * length * keys / MOST_LOGITS)
    rows = slice((length - 1) % stride, None, stride)

    key = key[:samples].float()
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    logits = query[:samples, ..., rows, :].float() @ key.mT  # (samples, heads, rows, keys)
    if attn_mask is not None:
        logits *= width**-0.5 if scale is None else scale
        mask = attn_mask.detach().expand(batch, *heads, length, keys)[:samples, ..., rows, :]
        logits = logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits.add_(mask)
    if is_causal:
        positions = torch.arange(max(length, keys), device=logits.device)
        # Over samples and heads first, which leaves one small matrix to mask.
        logits = (
            logits.flatten(0, -3).amax(0).where(positions[:keys] <= positions[:length][rows, None], -math.inf)
        )
    return logits.amax() * (1 if attn_mask is not None else width**-0.5 if scale is None else scale)


def of_multi_head(arguments: Mapping[str, Any]) -> Tensor:
    """From the arguments of `multi_head_attention_forward`, by their names. It projects its inputs itself."""
    query, key = (arguments[name].detach() for name in ("query", "key"))  # (length, batch, width)
    query, key = (each if each.dim() == 3 else each[:, None] for each in (query, key))
    (length, batch, _), keys, heads = query.shape, len(key), arguments["num_heads"]
    samples = max(min(MOST_LOGITS // (heads * length * keys), batch), 1)
    packed, bias = arguments["in_proj_weight"], arguments["in_proj_bias"]
    weights = (
        packed.chunk(3) if packed is not None else (arguments["q_proj_weight"], arguments["k_proj_weight"])
    )
    biases = (None, None) if bias is None else bias.float().chunk(3)
    query, key = (
        functional.linear(x[:, :samples].float(), weight.float(), shift)
        .unflatten(-1, (heads, -1))
        .permute(1, 2, 0, 3)
        for x, weight, shift in zip((query, key), weights, biases, strict=False)
    )

    masks = []
    if (mask := arguments.get("attn_mask")) is not None:
        masks.append(mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads))[:samples])
    if (padding := arguments.get("key_padding_mask")) is not None:
        masks.append(padding.reshape(batch, 1, 1, keys)[:samples])
    added = [torch.where(each, -math.inf, 0) if each.dtype == torch.bool else each for each in masks]
    return of_dot_product(query, key, attn_mask=sum(added[1:], added[0]) if added else None)
