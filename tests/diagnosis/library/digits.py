"""Small models on scikit-learn's digits, and the plain loop that trains them."""

import copy
import functools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

_images, _labels = load_digits(return_X_y=True)
_order = torch.randperm(len(_labels), generator=torch.Generator().manual_seed(0))
X, VAL_X = (torch.tensor(_images).float().view(-1, 1, 8, 8)[_order] / 16).split([1200, 597])
Y, VAL_Y = torch.tensor(_labels)[_order].split([1200, 597])


def loader(x=X, y=Y, batch_size=32, shuffle=True):
    return DataLoader(TensorDataset(x, y), batch_size, shuffle, drop_last=shuffle)


def val_loader(x=VAL_X, y=VAL_Y):
    return loader(x, y, 64, shuffle=False)


def convnet(first=nn.BatchNorm2d, second=nn.BatchNorm1d, between=nn.Identity, outputs=10):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), first(8), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(288, 32), between(), second(32), nn.ReLU(), nn.Linear(32, outputs)),
    )


def fit(model, batches=None, steps=120, loss=functional.cross_entropy, lr=0.01):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(model.train().parameters(), lr, fused=True)
    endless = (batch for _ in range(steps) for batch in batches or loader())
    for step, (x, y) in zip(range(steps), endless, strict=False):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model.eval()


_healthy = functools.cache(lambda: fit(convnet()))


def healthy():
    return copy.deepcopy(_healthy())


@torch.no_grad()
def spoil(model, *names):
    """Leaves these layers, or the last, with statistics that belong to other weights."""
    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    for norm in map(model.get_submodule, names) if names else norms[-1:]:
        signs = torch.arange(len(norm.running_mean)) % 2 * 2 - 1
        norm.running_mean += 2 * signs * norm.running_var.sqrt()
    return model


@torch.no_grad()
def accuracy(model, x=VAL_X, y=VAL_Y, batch_size=597):
    return (torch.cat([model(part) for part in x.split(batch_size)]).argmax(1) == y).double().mean().item()


def alarms(report):
    return [finding.code for finding in report.findings if finding.severity != "info"]
