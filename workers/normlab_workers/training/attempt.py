"""What surrounds the loop in one attempt at a run: its first words, its other ranks and its outcome."""

import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.metadata import version

from normlab.comparison.tuning.trials import TrialResult
from normlab.text import counted
from normlab.version import __version__
from normlab_workers.models.export import require_onnx
from normlab_workers.models.network import uses_own_kernels
from normlab_workers.protocol import Failed, Outcome, Started, Stopped, Succeeded, Train, TrialEnded
from normlab_workers.runtime.channel import Channel, Interrupted
from normlab_workers.runtime.devices import check_device, rank_devices
from normlab_workers.runtime.failures import CannotTrain, Diverged, describe_failure
from normlab_workers.training.conclusion import conclude, explain_divergence
from normlab_workers.training.learner import Learner
from normlab_workers.training.publisher import Checkpoints, Publisher
from normlab_workers.training.ranks.group import Ranks, SeveralRanks
from normlab_workers.training.ranks.leader import leading
from normlab_workers.training.state import State
from normlab_workers.training.trainer import Trainer

VERSIONS = {"normlab": __version__, "torch": version("torch")}


def explained(error: Exception, channel: Channel) -> Failed:
    if not isinstance(error, CannotTrain):
        channel.log(traceback.format_exc().rstrip())
    return describe_failure(error)


class Attempt:
    """Sends every event but the outcome, which `run` and `end` return."""

    def __init__(
        self,
        command: Train,
        channel: Channel,
        reference: bool,
        *,
        publish: bool = True,
        learner_type: type[Learner] = Learner,
    ) -> None:
        if command.spec.checkpoints.onnx:
            require_onnx()
        size = command.spec.resources.world_size
        self._command, self._channel, self._reference = command, channel, reference
        self._ranks = Ranks() if size == 1 else SeveralRanks(0, size)
        self.trainer = Trainer(command, channel, self._ranks, self._save, learner_type)
        self._publisher = Publisher(command, self.trainer.setup, channel) if publish else None
        self._announce()

    def run(self) -> Outcome:
        try:
            with self._other_ranks():
                self.trainer.run()
        except Exception as error:
            return self.end(error)
        return self.end()

    def end(self, cause: Exception | None = None) -> Outcome:
        """After the last step. `cause` is what the trainer raised: any but a stop or divergence goes on."""
        try:
            if cause is not None:
                raise cause
            return self._succeed()
        except Interrupted:
            return self._stop()
        except Diverged as divergence:
            return self._diverge(divergence)
        except Exception:
            with suppress(Exception):  # The first error is the one to report.
                self.trainer.report()
                self._save(self.trainer.checkpoints())
            raise

    def _other_ranks(self) -> AbstractContextManager[None]:
        if isinstance(self._ranks, SeveralRanks):
            return leading(self._ranks, self._command, self._channel, self._reference)
        return nullcontext()

    def _announce(self) -> None:
        trainer, setup, command = self.trainer, self.trainer.setup, self._command
        device = ",".join(dict.fromkeys(map(str, rank_devices(command))))
        backend = "reference" if self._reference else check_device(setup.device).backend
        own_layers = uses_own_kernels(trainer.model)
        self._channel.send(Started(device=device, backend=backend if own_layers else None, versions=VERSIONS))
        trained = sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
        self._channel.log(
            f"Training {trained:,} parameters on {len(setup.dataset.train):,} samples "
            f"of {command.spec.dataset}, for {counted(setup.total_steps, 'step')} "
            f"at batch size {command.spec.training.batch_size}."
        )
        self._channel.log(
            f"Device {device}, ranks {self._ranks.size}, threads {command.threads}, "
            f"{command.spec.training.precision}, back end {backend if own_layers else 'not needed'}."
        )
        for report in map(check_device, dict.fromkeys(rank_devices(command))):
            if report.problem and own_layers:
                self._channel.log(
                    f"WARNING: the kernels failed their check on {report.device}: {report.problem}"
                )
        if folds := command.spec.training.folds:
            self._channel.log(
                f"Validating on fold {command.spec.seeds[0] % folds} of the folds 0 to {folds - 1}, "
                f"which has {counted(len(setup.val), 'row')}."
            )
        if trainer.step:
            self._channel.log(f"Going on from step {trainer.step:,}.")
        elif start := command.spec.network.start_from:
            self._channel.log(f"Starting from the {start.ref} checkpoint of run {start.run}.")
        elif model := command.spec.network.pretrained:
            self._channel.log(f"Starting from {model}, on images of {setup.plan.image_size} pixels.")

    def _succeed(self) -> Succeeded | TrialEnded:
        trainer = self.trainer
        if self._command.trial:
            return TrialEnded(result=trainer.validation.trial_result())
        assert trainer.final is not None
        outcome, checkpoints = conclude(trainer.setup, trainer.model, trainer.final, self._channel)
        if self._publisher is not None:
            self._publisher.export(checkpoints)
        return outcome

    def _stop(self) -> Stopped:
        final, stop = self.trainer.final, self._channel.stop
        assert final is not None
        assert stop is not None
        checkpoints = final.checkpoints
        if not stop.resumable and "last" in checkpoints:
            # Before any validation, nothing is better.
            checkpoints = {"best": checkpoints["last"], **checkpoints}
        self._save(checkpoints, final.state if stop.resumable else None)
        self._channel.log(f"Stopped at step {self.trainer.step:,}.")
        return Stopped()

    def _diverge(self, divergence: Diverged) -> Failed | TrialEnded:
        if self._command.trial:
            self._channel.log(f"{divergence}.")
            return TrialEnded(result=TrialResult(outcome="diverged"))
        assert self.trainer.final is not None
        self._save(self.trainer.final.checkpoints)
        failure = explain_divergence(self.trainer.setup, self.trainer.model, divergence)
        self._channel.log(failure.message)
        return failure

    def _save(self, checkpoints: Checkpoints, state: State | None = None) -> None:
        if self._publisher is not None:
            self._publisher.save({} if self._command.trial else checkpoints, state)
