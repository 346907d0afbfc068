import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from normlab.lightning import NormlabCallback
from normlab.tracking import TrackingWarning
from tests.tracking.conftest import Net

pytestmark = pytest.mark.filterwarnings("ignore", "error::normlab.tracking.TrackingWarning")


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.1, fail_at=None):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses = Net(), []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        if self.global_step == self.hparams.fail_at:
            raise ValueError("a bad batch")
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, _, split="val"):
        self.log(f"{split}_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def test_step(self, batch, index):
        self.validation_step(batch, index, "test")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def fit(module, callback, **options):
    x = torch.randn(64, 4)
    loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=16)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=[callback], **quiet, **options)
    trainer.fit(module, loader, loader)
    trainer.test(module, loader, verbose=False)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_one_callback_reports_everything(client, name, accumulate):
    module, callback = Classifier(), NormlabCallback(name)
    fit(module, callback, accumulate_grad_batches=accumulate)

    run, series = client.run(callback.run.id), client.metrics(callback.run.id)
    epoch_ends = [steps // accumulate for steps in (4, 8, 12)]
    assert (run.status, run.parameters, run.total_steps) == (
        "succeeded",
        {"fail_at": None, "lr": 0.1},
        epoch_ends[-1],
    )
    assert sorted(series) == ["test_acc", "train_loss_epoch", "train_loss_step", "val_acc"]
    assert series["val_acc"].steps == series["train_loss_epoch"].steps == epoch_ends
    assert series["train_loss_step"].steps == list(range(1, epoch_ends[-1] + 1))
    assert series["train_loss_step"].values == module.losses[accumulate - 1 :: accumulate]
    assert run.score == max(series["val_acc"].values)
    assert client.statistics(run.id, "net.body.1").steps[-1] == client.checkpoints(run.id)[0].step == run.step
    assert client.diagnosis(run.id).scores.running == series["val_acc"].values[-1]


def test_a_module_that_cannot_be_diagnosed_still_trains(client, name):
    callback = NormlabCallback(name, diagnose={"forward": lambda model, batch: model(batch)})
    with pytest.warns(TrackingWarning, match="not diagnosed"):
        fit(Classifier(), callback)

    assert client.run(callback.run.id).status == "succeeded"


def test_an_exception_fails_the_run(client, name):
    callback = NormlabCallback(name)
    with pytest.raises(ValueError, match="a bad batch"):
        fit(Classifier(fail_at=5), callback)

    assert client.run(callback.run.id).error.message == "ValueError: a bad batch"
