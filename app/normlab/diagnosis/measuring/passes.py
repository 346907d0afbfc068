"""Passes over a split, each on a copy of the model: they score it, or estimate its statistics."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normlab.diagnosis.measurements import Score
from normlab.diagnosis.measuring.copies import device_of, light_copy, private_randomness, watching_inputs
from normlab.diagnosis.measuring.edits import Edit, Statistics, adopt, give_statistics, in_turn
from normlab.diagnosis.measuring.moments import ChannelMoments
from normlab.diagnosis.measuring.norms import Norm
from normlab.diagnosis.measuring.splits import Forward, Split
from normlab.diagnosis.measuring.survey import Survey

Progress = Callable[[Iterable[tuple[Any, int]], str, int], Iterable[tuple[Any, int]]]
"""Given a pass's chunks, its description and its samples, it yields the chunks."""

# More would only take memory.
CHANNELS_FOR_A_MEDIAN = 256
_MOST_CALLS = 256
_REPLICATES = 20


def silently(
    chunks: Iterable[tuple[Any, int]], _description: str, _samples: int
) -> Iterable[tuple[Any, int]]:
    return chunks


@dataclass
class Estimate:
    moments: dict[tuple[str, int], ChannelMoments] = field(
        default_factory=lambda: defaultdict(ChannelMoments)
    )
    """By layer and call. Unless calls are kept apart, all count as call 0."""
    statistics: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    """The mean and variance of each call, for the layers that may take them."""
    first_means: list[Tensor] = field(default_factory=list)
    """Each sample's channel means at the first layer, in the order visited."""
    rows: Tensor | None = None

    @property
    def pooled(self) -> Statistics:
        return {name: calls[0] for name, calls in self.statistics.items()}


@dataclass(frozen=True)
class Passes:
    model: nn.Module
    forward: Forward
    survey: Survey
    progress: Progress = silently
    draw: int = 0
    """Passes with another number draw other random numbers."""

    def rows(self, description: str, split: Split, edit: Edit = in_turn(), multiple_of: int = 1) -> Tensor:  # noqa: B008
        """What the split's scorer keeps of each sample."""
        copied = light_copy(self.model)
        edit(copied)
        return torch.cat(list(self.run(description, copied, split, multiple_of)))

    def estimate(self, description: str, split: Split, *, per_call: bool = False) -> Estimate:
        """Estimates every layer's statistics in one pass, in eval mode.

        Just before a layer runs, it takes the moments pooled so far as its running values. So a deep layer
        sees what it will see in eval mode, not the jitter of small batches, and without a pass for each
        layer. Frozen layers are measured, but keep the values that the network was trained around.
        """
        copied, estimate, calls = light_copy(self.model), Estimate(), Counter[str]()
        give_statistics(self.survey.stateless, copied)
        norms = [norm for each in self.survey.norms if (norm := each.within(copied)).has_running_statistics]
        kept = {name for name in self.survey.frozen if _is_finite(Norm.at(copied, name))}

        def observe(norm: Norm, x: Tensor) -> None:
            call = min(calls[norm.name], _MOST_CALLS - 1) if per_call else 0
            moments = estimate.moments[norm.name, call]
            means = moments.add(x)
            if norm is norms[0] and not calls[norm.name]:
                estimate.first_means.append(means[:, :CHANNELS_FOR_A_MEDIAN].clone())
            calls[norm.name] += 1
            if norm.name not in kept:
                variance = (
                    moments.variance_within_samples if norm.type == "instance_norm" else moments.variance
                )
                adopt(norm, moments.mean, variance)
                estimate.statistics.setdefault(norm.name, [])[call : call + 1] = [(moments.mean, variance)]

        rows = []
        with copied.register_forward_pre_hook(lambda *_: calls.clear()), watching_inputs(norms, observe):
            for each in self.run(description, copied, split):
                rows.append(each)
                calls.clear()  # A user's `forward` may never call the model itself.
        estimate.rows = torch.cat(rows) if split.scorer else None
        return estimate

    def run(
        self, description: str, copied: nn.Module, split: Split, multiple_of: int = 1
    ) -> Iterator[Tensor]:
        """Each pass draws the same random numbers, so that two differ only by their edits."""
        with private_randomness(device_of(self.model), self.draw):
            for batch, samples in self.progress(split.chunks(multiple_of), description, len(split)):
                output = self.forward(copied, batch)
                rows = split.scorer.rows(output, batch) if split.scorer else torch.empty(0)
                del output  # A language model's logits may outweigh its weights.
                yield (rows[:samples] if split.can_regroup else rows).cpu()


def score_of(rows: Tensor, split: Split) -> Score:
    scorer = split.scorer
    assert scorer is not None
    count = min(_REPLICATES, len(split.parts) if scorer.by_batch else len(rows))
    parts: Sequence[Tensor] = rows.tensor_split(count)
    others = (torch.cat([*parts[:index], *parts[index + 1 :]]) for index in range(count if count > 1 else 0))
    value = scorer.total(rows)
    return Score(
        value=value,
        replicates=[scorer.total(each) for each in others] or [value],
        accuracy=scorer.accuracy(rows) if scorer.accuracy else None,
    )


def _is_finite(norm: Norm) -> bool:
    return bool(torch.cat(norm.statistics).isfinite().all())
