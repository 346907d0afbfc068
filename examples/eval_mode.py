"""From a model that fails in eval mode to a repaired one, with no service: python examples/eval_mode.py

It keeps a moving average of the weights, as many training scripts do, and forgets the batch norms' buffers.

Its data comes with scikit-learn: pip install scikit-learn.
"""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import normlab

torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
train_set, val_set = random_split(digits, [0.7, 0.3])
train_loader, val_loader = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 64)

model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(32 * 3 * 3, 10)),
)
averaged = copy.deepcopy(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for _ in range(5):
    for x, y in train_loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        for mean, latest in zip(averaged.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(latest.data, 0.05)

report = normlab.diagnose(averaged, train_loader, val_loader)
print(report)
report.save("report.html")

repaired = report.repaired()
right = sum(int((repaired(x).argmax(1) == y).sum()) for x, y in val_loader)
print(f"\nThe repaired model gets {right} of {len(val_set)} right. The plots are in report.html.")
