"""After the last step, on the first rank alone: the examination, the test score and the results."""

import copy
from dataclasses import replace

from torch import nn

from normlab.records import CheckpointRef, ConfusionMatrix, Results, Scores
from normlab_workers.models.weights import Checkpoint, copy_weights
from normlab_workers.protocol import Failed, Succeeded
from normlab_workers.runtime.channel import Channel
from normlab_workers.runtime.failures import Diverged
from normlab_workers.training.data.samples import DeviceSplit, InterruptibleSplit
from normlab_workers.training.evaluation import Evaluation, evaluate
from normlab_workers.training.probes import Examination, examine, examine_divergence
from normlab_workers.training.ranks.group import Ranks
from normlab_workers.training.trainer import Trainer


def conclude(trainer: Trainer, channel: Channel) -> tuple[Succeeded, dict[CheckpointRef, Checkpoint]]:
    assert trainer.final is not None
    best, last = trainer.final.checkpoints["best"], trainer.final.checkpoints["last"]
    test_split = DeviceSplit(trainer.dataset.test, trainer.device)

    def score(model: nn.Module, split: DeviceSplit) -> Evaluation:
        return evaluate(model, split, trainer.validation.batch_size, Ranks(), channel.check_stop)

    test = score(_model_at(trainer, best), test_split)
    best = replace(best, scores=best.scores.model_copy(update={"test_accuracy": test.accuracy}))
    checkpoints: dict[CheckpointRef, Checkpoint] = {"best": best, "last": last}
    examination = _examine(trainer, _model_at(trainer, last), channel)
    if (recalibrated := examination.recalibrated) is not None:
        val, retest = score(recalibrated, trainer.validation.split), score(recalibrated, test_split)
        scores = Scores(val_accuracy=val.accuracy, val_loss=val.loss, test_accuracy=retest.accuracy)
        checkpoints["recalibrated"] = Checkpoint(last.step, copy_weights(recalibrated), scores)

    results = Results(
        best_step=best.step,
        samples_per_second=trainer.batches.samples_up_to(trainer.step) / trainer.training_seconds,
        **best.scores.model_dump(),
    )
    channel.log(
        f"The best checkpoint, at step {best.step:,}, scores {results.val_accuracy:.2%} on val and "
        f"{results.test_accuracy:.2%} on test. Trained at {results.samples_per_second:,.0f} samples a second."
    )
    classes = trainer.dataset.manifest.classes
    confusion = ConfusionMatrix(classes=classes, counts=test.confusion(len(classes)))
    outcome = Succeeded(results=results, confusion_matrix=confusion, measurements=examination.measurements)
    return outcome, checkpoints


def explain_divergence(trainer: Trainer, divergence: Diverged) -> Failed:
    inputs = trainer.batches.at(divergence.step, Ranks()).inputs
    measurements = examine_divergence(
        trainer.learner.model, trainer.spec, trainer.plan, inputs, divergence.step
    )
    layer = measurements.divergence and measurements.divergence.layer
    where = f", first in layer {layer}" if layer else ""
    return Failed(
        code="diverged",
        message=f"{divergence}{where}. The run's diagnosis says what to change.",
        measurements=measurements,
    )


def _model_at(trainer: Trainer, checkpoint: Checkpoint) -> nn.Module:
    """A copy, since a stop from here on still saves the trainer's own state."""
    model = copy.deepcopy(trainer.learner.model)
    model.load_state_dict(checkpoint.weights)
    return model


def _examine(trainer: Trainer, model: nn.Module, channel: Channel) -> Examination:
    train = InterruptibleSplit(trainer.batches.split, channel.check_stop)
    val = InterruptibleSplit(trainer.validation.split, channel.check_stop)
    order = trainer.batches.order_at(trainer.step)
    return examine(model, trainer.spec, trainer.plan, train, val, order, trainer.step)
