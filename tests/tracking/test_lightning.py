import signal

import lightning
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from normlab.lightning import NormlabCallback
from normlab.tracking import TrackingWarning
from tests.tracking.conftest import Net

pytestmark = pytest.mark.filterwarnings("ignore", "error::normlab.tracking.TrackingWarning")


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.1, fail_at=None, **_):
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


def fit(module, *callbacks, val=None, dataset=TensorDataset, **options):
    x = torch.randn(64, 4)
    loader = DataLoader(dataset(x, (x[:, 0] > 0).long()), batch_size=16)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=3, accelerator="cpu", callbacks=list(callbacks), **quiet, **options
    )
    trainer.fit(module, loader, loader if val is None else val)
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


def test_sigterm_is_no_success(client, name):
    callback = NormlabCallback(name)
    scheduler = LambdaCallback(on_train_epoch_end=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        fit(Classifier(), callback, scheduler)

    run = client.run(callback.run.id)
    assert (run.status, run.step) == ("failed", 4)
    assert "SIGTERM" in run.error.message


def test_a_diagnosis_copies_no_dataset(client, name):
    copies = []

    class Counted(TensorDataset):
        def __deepcopy__(self, _):
            copies.append(1)
            return self

    callback = NormlabCallback(name)
    fit(Classifier(), callback, dataset=Counted)

    assert client.diagnosis(callback.run.id).step == 12
    assert not copies


def test_no_validation_and_huge_hyperparameters(client, name):
    callback = NormlabCallback(name)
    fit(Classifier(vocabulary=["word"] * 20_000), callback, val=[])

    run = client.run(callback.run.id)
    assert (run.status, run.parameters["lr"]) == ("succeeded", 0.1)
    assert client.diagnosis(run.id).scores.running is not None


def test_tracking_never_ends_the_training(client, name, normlab, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    class OddNames(Classifier):
        def on_train_batch_start(self, *_):
            self.log("x" * 300, 1.0)

    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.warns(TrackingWarning) as caught:
        fit(OddNames(), NormlabCallback(name, token="a-wrong-token"))

    said = [str(each.message) for each in caught if each.category is TrackingWarning]
    for message, cause in zip(said, ["needs its token", "is not logged", "No space left"], strict=True):
        assert cause in message
    assert "(succeeded)" in normlab("sync").out
    assert len(client.metrics(client.runs(limit=1)[0].id)["train_loss_step"].steps) == 12


@pytest.mark.parametrize("has_batch_norm", [True, False])
def test_weight_averaging_is_no_fault_and_its_weights_are_the_ones_saved(
    client, name, tmp_path, has_batch_norm
):
    module, callback = Classifier(), NormlabCallback(name)
    module.net = module.net if has_batch_norm else nn.Linear(4, 2)
    fit(module, callback, StochasticWeightAveraging(0.05, swa_epoch_start=1))

    assert callback.run.findings == []
    (weights,) = client.download(callback.run.id, tmp_path, ref="last")
    torch.testing.assert_close(safetensors.torch.load_file(weights), module.state_dict(), rtol=0, atol=0)
