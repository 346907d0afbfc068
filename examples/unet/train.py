"""Trains a small U-Net at batch size 2 with one norm: python train.py batch_norm 0 0.003

The README beside this file has the command that compares norms.
"""

import argparse

import torch
from cells import make_cells
from torch import nn
from torch.utils.data import DataLoader
from unet import UNet

import normlab
from normlab_kernels import swap_norms

BATCH_SIZE, VALIDATIONS = 2, 6

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("norm", help="such as batch_norm, group_norm, instance_norm or none")
parser.add_argument("seed", type=int)
parser.add_argument("lr", type=float)
parser.add_argument("--steps", type=int, default=600)
options = parser.parse_args()

train_set, val_set = make_cells(BATCH_SIZE * options.steps, seed=0), make_cells(128, seed=1)
torch.manual_seed(options.seed)
train_loader, val_loader = DataLoader(train_set, BATCH_SIZE, shuffle=True), DataLoader(val_set, 32)
model = swap_norms(UNet(), options.norm)
optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)


@torch.no_grad()
def dice():
    """Twice the overlap of the predicted and the true cells, over the sum of their areas."""
    model.eval()
    found = torch.cat([model(images) > 0 for images, _ in val_loader])
    model.train()
    true = val_set.tensors[1]
    return 2 * (found * true).sum() / (found.sum() + true.sum())


parameters = {"norm": options.norm, "lr": options.lr}
with normlab.track(
    model, name="unet", parameters=parameters, seed=options.seed, total_steps=options.steps
) as run:
    for step, (images, masks) in enumerate(train_loader, 1):
        loss = nn.functional.binary_cross_entropy_with_logits(model(images), masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        run.log({"train/loss": loss}, step=step)
        if step * VALIDATIONS % options.steps < VALIDATIONS:
            run.log({"val/dice": (score := dice())}, step=step)
            print(f"Step {step}: Dice {score:.3f}", flush=True)
    run.diagnose(train_loader, val_loader, samples=128, progress=False)
    run.save()
