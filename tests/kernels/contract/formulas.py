"""The layers in float64, as their documentation writes them. Nothing here is shared with the package."""

import math

import torch


def per_channel(values, x):
    return values.double().view(-1, *[1] * (x.dim() - 2))


def except_channels(x):
    return [0, *range(2, x.dim())]


def batch_moments(x, ghost_batch_size=None):
    """For each group: its values, their count for one channel, mean and M2."""
    for group in x.split(ghost_batch_size or len(x)):
        mean = group.mean(except_channels(x), keepdim=True)
        m2 = (group - mean).square().sum(except_channels(x), keepdim=True)
        yield group, group.numel() // x.shape[1], mean, m2


def batch_normalized(x, eps, bessel="running", ghost_batch_size=None):
    """h and r, both in the shape of x."""
    hs, rs = [], []
    for group, n, mean, m2 in batch_moments(x, ghost_batch_size):
        r = (m2 / (n - (bessel == "both")) + eps).rsqrt() if n > 1 else torch.zeros_like(mean)
        hs.append((group - mean) * r)
        rs.append(r.expand_as(group))
    return torch.cat(hs), torch.cat(rs)


def online_normalized(x, mean, var, eps, momentum, track_variance):
    """h, r and the mean that was taken off, in the shape of x; then the final mean and variance."""
    a, rs, means = 1 - momentum, [], []
    for sample in x.reshape(len(x), x.shape[1], -1):
        d = sample.mean(1) - mean
        mean = mean + (1 - a) * d
        var = a * var + track_variance * ((1 - a) * sample.var(1, correction=0) + a * (1 - a) * d**2)
        means.append(mean[:, None].expand_as(sample))
        rs.append((var + eps).rsqrt()[:, None].expand_as(sample))
    r, means = torch.stack(rs).view(x.shape), torch.stack(means).view(x.shape)
    return (x - means) * r, r, means, mean, var


def controlled_gradient(weighted_grad, h, r, scale, shift, momentum):
    """dx, and the final control values."""
    dxs = []
    for g, h_now, r_now in zip(
        *(t.reshape(len(h), h.shape[1], -1) for t in (weighted_grad, h, r)), strict=True
    ):
        q = g - momentum * scale[:, None] * h_now
        scale = scale + (q * h_now).mean(1)
        dxs.append(q * r_now - momentum * shift[:, None])
        shift = shift + dxs[-1].mean(1)
    return torch.stack(dxs).view(h.shape), scale, shift


def vector_norm(x, q, p, eps):
    """u and dx for vectors along dimension 1, given the weighted gradient q; and the size of dx's terms."""
    dot, dot_size = (q * x).sum(1, keepdim=True), (q * x).abs().sum(1, keepdim=True)
    if math.isinf(p):
        norm = x.abs().amax(1, keepdim=True) + eps
        is_largest = x.abs() == x.abs().amax(1, keepdim=True)
        slope = x.sign() * (is_largest & (is_largest.cumsum(1) == 1)) / norm
    else:
        powers = x.abs().pow(p).sum(1, keepdim=True) + eps
        norm = powers ** (1 / p)
        slope = torch.where(x == 0, 0, x.sign() * x.abs().pow(p - 1) / powers)
    results = x / norm, (q - slope * dot) / norm, (q.abs() + slope.abs() * dot_size) / norm
    return [result.masked_fill((x == 0).all(1, keepdim=True), 0) for result in results]
