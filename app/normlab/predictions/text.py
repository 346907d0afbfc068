"""A language model at work: it scores a text line by line, or continues one."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import Manifest
from normlab.datasets.names import some_of
from normlab.datasets.new_data import Note
from normlab.datasets.text import Corpus, Vocabulary
from normlab.errors import Invalid
from normlab.predictions.generation import Generation
from normlab.predictions.results import Columns
from normlab.predictions.stream import Forward, Stream
from normlab.records import PredictionSummary
from normlab.scores.metrics import LOSS
from normlab.spec.lazy import torch
from normlab.spec.tasks import Task
from normlab.text import counted

LONGEST_ROW = 10_000
LINE = re.compile(rf".{{0,{LONGEST_ROW}}}\n|.{{1,{LONGEST_ROW}}}")
CHARACTERS_AT_ONCE = 2**14
DIVERGED = "The model's output is not finite, so its training has diverged."


@dataclass(frozen=True)
class LanguageModel:
    manifest: Manifest
    forward: Forward
    context: int
    batch_size: int

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.manifest.classes)

    @cached_property
    def start(self) -> int:
        """What stands before a text's first character: a line's end, or else the commonest character."""
        counts = self.manifest.class_counts
        return self.manifest.classes.index("\n" if "\n" in counts else max(counts, key=counts.__getitem__))

    def logits(self, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        if not np.isfinite(logits := self.forward(tokens)).all():
            raise Invalid.at("", DIVERGED)
        return logits.astype(np.float64)

    def sample(self, generation: Generation) -> Iterator[str]:
        """The continuation, a character at a time."""
        prompt = unicodedata.normalize("NFC", generation.prompt.replace("\r\n", "\n"))
        if unknown := sorted(set(prompt) - set(self.manifest.classes)):
            raise Invalid.at(
                "prompt", f"The model's text had no {some_of(unknown)}. Leave that out of the prompt."
            )
        tokens = self.vocabulary(prompt).tolist() or [self.start]
        random = np.random.default_rng(generation.seed)
        for _ in range(generation.length):
            logits = self.logits(np.array([tokens[-self.context :]]))[0, -1]
            allowed = np.argsort(-logits, kind="stable")[: generation.top_k]
            # The Gumbel trick: it needs no softmax, and a temperature of 0 is no special case.
            noisy = logits[allowed] + generation.temperature * random.gumbel(size=len(allowed))
            tokens.append(int(allowed[noisy.argmax()]))
            yield self.manifest.classes[tokens[-1]]


class GenerationStream(Stream):
    """One row, with the prompt and its continuation."""

    def __init__(self, model: LanguageModel, generation: Generation) -> None:
        super().__init__(1, ["prompt"], ["prediction"])
        self._model, self._generation = model, generation

    def __iter__(self) -> Iterator[Columns]:
        characters = []
        for character in self._model.sample(self._generation):
            characters.append(character)
            yield {}
        yield self._part([[self._generation.prompt]], [["".join(characters)]], [None])

    def summary(self) -> PredictionSummary:
        return self._summary([])


class TextStream(Stream):
    """A row for each line, with the mean loss of its characters."""

    def __init__(self, model: LanguageModel, corpus: Corpus, task: Task) -> None:
        super().__init__(sum(map(len, _lines(corpus))), ["text"], [LOSS.name])
        if not self.rows:
            raise Invalid.at("file", "The text is empty.")
        self._model, self._corpus, self._task = model, corpus, task
        self._previous, self._scored, self._unknown = model.start, 0, set[str]()
        self._sums = torch.zeros(2, task.condensed_width, dtype=torch.float64)

    def __iter__(self) -> Iterator[Columns]:
        for lines in _lines(self._corpus):
            ids = self._model.vocabulary("".join(lines))
            is_known = ids >= 0
            losses = np.zeros(len(ids))
            if is_known.any():
                losses[is_known] = self._score(ids[is_known])
            means, notes = list[float | None](), list[Note | None]()
            for line, end in zip(lines, np.cumsum(list(map(len, lines))).tolist(), strict=True):
                own = np.flatnonzero(is_known[end - len(line) : end]) + end - len(line)
                means.append(round(float(losses[own].mean()), 5) if len(own) else None)
                unknown = set(line) - set(self._model.manifest.classes) if len(own) < len(line) else set()
                notes.append(Note(f"skipped {some_of(sorted(unknown))}", refuses=False) if unknown else None)
                self._unknown |= unknown
            yield self._part([[line.removesuffix("\n") for line in lines]], [means], notes)

    def _score(self, targets: NDArray[np.int64]) -> NDArray[np.float64]:
        """In consecutive windows of the model's context, as its run was scored."""
        model, count = self._model, len(targets)
        padded = np.pad(np.append(self._previous, targets), (0, -count % model.context))
        inputs, size = padded[:-1].reshape(-1, model.context), model.batch_size
        losses = []
        for at in range(0, len(inputs), size):
            # To the task, each character is a window of its own, so that each gets a loss.
            wanted = torch.from_numpy(targets[at * model.context : (at + size) * model.context, None])
            logits = torch.from_numpy(model.logits(inputs[at : at + size])).flatten(0, 1)[: len(wanted), None]
            usual = self._task.baseline_output.expand_as(logits)
            condensed = torch.stack([self._task.condense(each, wanted) for each in (logits, usual)])
            self._sums += condensed.sum(1)
            losses.append(condensed[0, :, 0].numpy())
        self._previous, self._scored = targets[-1], self._scored + count
        return np.concatenate(losses)

    def summary(self) -> PredictionSummary:
        skipped = f"The model's text lacked {counted(len(self._unknown), 'character')} of this one"
        warnings = [f"{skipped}, which it skips: {some_of(sorted(self._unknown))}."] * bool(self._unknown)
        summary = self._summary([*self._corpus.warnings, *warnings])
        if self._scored:
            means = (self._sums / self._scored).split(1)
            summary.scores, summary.baseline = (self._task.scores(mean, mean) for mean in means)
            summary.scored_rows, summary.scored_unit = self._scored, "character"
        return summary


def _lines(corpus: Corpus) -> Iterator[list[str]]:
    """Some at a time, each with its end. A very long one is cut into several."""
    for block in corpus.blocks():
        lines, size = list[str](), 0
        for line in LINE.findall(block):
            if size >= CHARACTERS_AT_ONCE:
                yield lines
                lines, size = [], 0
            lines.append(line)
            size += len(line)
        if lines:
            yield lines
