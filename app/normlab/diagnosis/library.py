"""The two public calls, from a model and its loaders to a report or to fresh statistics."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, get_args

import torch
from rich.console import Console
from rich.progress import Progress as ProgressBar
from torch import nn

from normlab.diagnosis.measurements import HalfPrecision, Measurements
from normlab.diagnosis.measuring import causality, padding
from normlab.diagnosis.measuring.copies import device_of, light_copy, private_randomness
from normlab.diagnosis.measuring.edits import load_statistics, use_batch_statistics
from normlab.diagnosis.measuring.examination import examine, first_broken_weights
from normlab.diagnosis.measuring.norms import find_norms, unwrap
from normlab.diagnosis.measuring.passes import Passes, Progress
from normlab.diagnosis.measuring.splits import Forward, Scorer, Split
from normlab.diagnosis.measuring.survey import survey
from normlab.diagnosis.report.report import Report
from normlab.diagnosis.sampling import calling, splitting
from normlab.diagnosis.sampling.loading import Drawn, draw, to_device
from normlab.diagnosis.sampling.scoring import Loss, Score, loss_scorer, users_scorer, usual_scorer


def diagnose(
    model: nn.Module,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any] | None = None,
    *,
    forward: Forward | None = None,
    loss: Loss | None = None,
    score: Score | None = None,
    higher_is_better: bool = True,
    deploy: HalfPrecision | torch.dtype | None = None,
    samples: int | None = None,
    progress: bool = True,
) -> Report:
    """Finds out why a model is worse in eval mode, what that costs, and what cures it. It changes nothing.

    train_loader: the batches as training took them, at the same size and in the same kind of order.
    val_loader: the batches to score. Without it, the training batches are scored.
    forward: `forward(model, batch)` gives the output, where batches are not `(x, y)` or Hugging Face's.
    loss: `loss(output, labels)`, such as the criterion that trained it, in place of the usual score.
    score: `score(output, batch)` gives a number, or one for each sample, in place of the usual score.
    higher_is_better: the direction of `score`.
    deploy: "float16" or "bfloat16", if it will run in that. `repaired` then gives it in that precision.
    samples: the most to take from each loader. By default 2,048, or as many as fill 1 GiB.
    progress: whether to show a progress bar in a terminal or notebook.
    """
    model, precision = _checked(model, samples), _half_precision(deploy)
    if loss is not None and score is not None:
        raise ValueError("Pass either loss= or score=, not both.")
    with _measuring(model, progress) as show:
        reader = _Reader(model, forward, samples, loss, score, higher_is_better)
        train_drawn = reader.draw(train_loader, "train_loader", keep_batches=True)
        val_drawn = (
            train_drawn if val_loader is None else reader.draw(val_loader, "val_loader", keep_batches=False)
        )
        val = reader.scored_split(val_drawn)
        train = val if val_drawn is train_drawn else reader.split_scored_like(train_drawn, val)
        regime = splitting.regime_of(train_drawn, train, bool(train.scorer and train.scorer.accuracy))
        known = Measurements(
            train_rows=train_drawn.rows,
            val_rows=val_drawn.rows,
            scored_on="training" if val_loader is None else "validation",
            is_like_for_like=train_drawn.is_fair and val_drawn.is_fair,
        )
        probes = [*padding.PROBES, *causality.PROBES]
        examination = examine(
            model, reader.forward, train, val, regime, known, show, further_probes=probes, deploy=precision
        )
        _check_something_was_measured(examination.measurements)
    return Report(model, examination)


def recalibrate(
    model: nn.Module,
    train_loader: Iterable[Any],
    *,
    forward: Forward | None = None,
    samples: int | None = None,
    progress: bool = True,
) -> None:
    """Replaces the running statistics, in place, by precise ones that are measured with dropout off.

    Frozen layers keep theirs, and nothing else changes. The arguments are those of `diagnose`.
    """
    model = _checked(model, samples)
    if (broken := first_broken_weights(model)) is not None:
        raise ValueError(f"Layer {broken} has NaN or infinity in its weights, which no statistics can fix.")
    with _measuring(model, progress) as show:
        reader = _Reader(model, forward, samples)
        drawn = reader.draw(train_loader, "train_loader", keep_batches=False)
        train = reader.split(drawn, reader.first_output(drawn))
        found = survey(model, reader.forward, train)
        if found.stateful:
            estimate = Passes(model, reader.forward, found, show).estimate("Measuring the statistics", train)
            load_statistics(estimate.pooled, model)


@dataclass(frozen=True)
class _Reader:
    """Makes splits of the user's loaders, by their `forward` and `score` or by the usual conventions."""

    model: nn.Module
    users_forward: Forward | None
    samples: int | None
    loss: Loss | None = None
    score: Score | None = None
    higher_is_better: bool = True

    @property
    def forward(self) -> Forward:
        return self.users_forward or calling.usual_forward

    def draw(self, data: Iterable[Any], name: str, *, keep_batches: bool) -> Drawn:
        drawn = draw(data, name, self.samples, keep_batches=keep_batches)
        if self.users_forward is None and self.score is None:
            return replace(drawn, batches=[calling.essentials(self.model, batch) for batch in drawn.batches])
        return drawn

    def split(self, drawn: Drawn, output: Any, scorer: Scorer | None = None) -> Split:
        device, is_users = device_of(self.model), self.score is not None or self.loss is not None

        def regrouped(drawn: Drawn) -> Split | None:
            split = splitting.regrouped(drawn, device, output, keep_batch_size=is_users)
            return split if split and splitting.rows_are_samples(self.model, self.forward, split) else None

        split = regrouped(drawn) or replace(
            splitting.as_given(drawn, device),
            first_batch=regrouped(replace(drawn, batches=drawn.batches[:1])),
        )
        if scorer and is_users and not split.can_regroup:  # A batch's samples may all have the same label.
            scorer = replace(scorer, baseline=None)
        return replace(split, scorer=scorer)

    def scored_split(self, drawn: Drawn) -> Split:
        output = self.first_output(drawn)
        return self.split(drawn, output, self._scorer(drawn, output))

    def split_scored_like(self, drawn: Drawn, val: Split) -> Split:
        """Training batches may have no labels, or mixed ones, and are then not scored."""
        output, scorer = self.first_output(drawn), None
        with suppress(Exception):
            scorer = self._scorer(drawn, output)
        if scorer and val.scorer and (scorer.ranking or val.scorer.ranking):
            # Which classes are rare is the validation data's to say, and its scorer reads one form of label.
            own, other = (calling.labels_of(each) for each in (drawn.batches[0], val.take(val.parts[0])))
            scorer = val.scorer if own.dim() == other.dim() else None
        is_alike = scorer and val.scorer and scorer.metric == val.scorer.metric
        return self.split(drawn, output, scorer if is_alike else None)

    def first_output(self, drawn: Drawn) -> Any:
        """As train mode gives it, since broken statistics would hide what range the outputs have."""
        copied = light_copy(self.model)
        learning = (norm for norm in find_norms(copied) if not norm.is_always_frozen)
        use_batch_statistics({norm.name: None for norm in learning if norm.type == "batch_norm"}, copied)
        try:
            with _refusing_calls(self.model):
                return self.forward(copied, to_device(drawn.batches[0], device_of(copied)))
        except (TypeError, RuntimeError, AttributeError) as error:
            if self.users_forward is not None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"The model did not take the first part of a batch: {error}\n"
                f"To say how to call it, pass {calling.FORWARD_EXAMPLE}."
            ) from error

    def _scorer(self, drawn: Drawn, output: Any) -> Scorer:
        batch = to_device(drawn.batches[0], device_of(self.model))
        if self.loss is not None:
            return loss_scorer(self.loss, output, batch)
        if self.score is not None:
            return users_scorer(self.score, self.higher_is_better, output, batch)
        return usual_scorer(output, drawn.batches)


def _half_precision(deploy: HalfPrecision | torch.dtype | None) -> HalfPrecision | None:
    if deploy is None:
        return None
    names: tuple[HalfPrecision, ...] = get_args(HalfPrecision)
    for name in names:
        if deploy in (name, getattr(torch, name)):
            return name
    raise ValueError(f'deploy must be "float16" or "bfloat16", not {deploy!r}.')


@contextmanager
def _refusing_calls(original: nn.Module) -> Iterator[None]:
    """A trial that ran the original would show nothing, and in train mode would change it."""
    thread = threading.get_ident()

    def refuse(*_: object) -> None:
        if threading.get_ident() == thread:
            raise ValueError(
                "The model itself was called in place of its copy. Have forward= call the model that it is "
                "given, and have the model reach its layers through self."
            )

    with ExitStack() as hooks:
        for module in original.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield


def _checked(model: nn.Module, samples: int | None) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if samples is not None and samples < 2:
        raise ValueError(f"samples must be at least 2, not {samples}.")
    model = unwrap(model)
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        raise ValueError("The model has lazy layers that have never run, so it has not been trained.")
    scripted = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
    if any(module is model or hasattr(module, "running_mean") for module in scripted):
        raise ValueError("TorchScript hides the inputs of its layers. Pass the nn.Module that was scripted.")
    return model


def _check_something_was_measured(measured: Measurements) -> None:
    if measured.unused_layers and not measured.layers:
        raise ValueError(
            f"No norm was called as a module, not even {measured.unused_layers[0]}, so nothing could be "
            "measured. Pass the model as it was before any export or fusion."
        )


@contextmanager
def _measuring(model: nn.Module, progress: bool) -> Iterator[Progress]:
    console = Console(stderr=True)
    is_shown = progress and (console.is_terminal or console.is_jupyter)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(private_randomness(device_of(model)))
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and importing it takes seconds.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        bar = stack.enter_context(ProgressBar(console=console, transient=True, disable=not is_shown))
        task = bar.add_task("Drawing samples", total=None)

        def show(
            chunks: Iterable[tuple[Any, int]], description: str, samples: int
        ) -> Iterator[tuple[Any, int]]:
            bar.reset(task, description=description, total=samples)
            for chunk in chunks:
                yield chunk
                bar.advance(task, chunk[1])

        yield show
