import uuid

import pytest
import torch
from torch import nn

from normlab import Client
from tests.cli.conftest import normlab  # noqa: F401
from tests.support.live import LiveService

TOKEN = "a-long-secret"


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with LiveService(
        tmp_path_factory.mktemp("tracking"), workers=0, token=TOKEN, max_series_per_run=20
    ) as live:
        yield live


@pytest.fixture(autouse=True)
def spools(tmp_path, monkeypatch):
    """Runs are offline, unless a test asks for `client`."""
    monkeypatch.setenv("NORMLAB_SPOOL_DIR", str(tmp_path / "spools"))
    monkeypatch.setenv("NORMLAB_OFFLINE", "1")
    return tmp_path / "spools"


@pytest.fixture
def client(server, spools, monkeypatch):
    monkeypatch.delenv("NORMLAB_OFFLINE")
    monkeypatch.setenv("NORMLAB_URL", server.url)
    monkeypatch.setenv("NORMLAB_TOKEN", TOKEN)
    with Client() as connected:
        yield connected


@pytest.fixture
def name():
    return uuid.uuid4().hex


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True))
        self.head = nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.LayerNorm(8), nn.Linear(8, 2)
        )

    def forward(self, x):
        return self.head(self.body(x))


def batch(device="cpu"):
    x = torch.randn(16, 4).to(device)
    return x, (x[:, 0] > 0).long()


class Loop:
    """A user's training step, in parts."""

    def __init__(self, model=None, device="cpu"):
        self.model, self.device = (Net() if model is None else model).to(device), device
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def loss(self, scale=1):
        x, y = batch(self.device)
        return nn.functional.cross_entropy(self.model(x * scale), y)

    def step(self, accumulate=1):
        self.optimizer.zero_grad()
        for _ in range(accumulate):
            (loss := self.loss()).backward()
        self.optimizer.step()
        return loss

    def train(self, run, steps, **options):
        losses = []
        for step in range(run.step + 1, run.step + steps + 1):
            losses.append(self.step(**options))
            run.log({"train/loss": losses[-1]}, step=step)
        return losses
