"""Tracks a plain training loop: `normlab serve`, and then python examples/own_loop.py

It trains two seeds at two momenta. The loss curves of a seed are the same, and only one momentum is healthy.
Its data comes with scikit-learn: pip install scikit-learn.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import normlab

EPOCHS = 5

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
train_set, val_set = random_split(digits, [0.7, 0.3], torch.Generator().manual_seed(0))
train_loader, val_loader = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 64)


@torch.no_grad()
def accuracy(model):
    model.eval()
    right = sum((model(x).argmax(1) == y).sum() for x, y in val_loader)
    model.train()
    return right / len(val_set)


def train(momentum, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16, momentum=momentum), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32, momentum=momentum), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with normlab.track(model, name="own-loop", parameters={"momentum": momentum}, seed=seed) as run:
        for _ in range(EPOCHS):
            for x, y in train_loader:
                loss = nn.functional.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log({"train/loss": loss})
            run.log({"val/accuracy": accuracy(model)})
        report = run.diagnose(train_loader, val_loader)
        run.save()
    print(f"momentum {momentum}, seed {seed}: {report.health} at {report.scores.running:.1%}, {run.url}")


for momentum in (0.1, 0.001):
    for seed in (0, 1):
        train(momentum, seed)
