"""Submitting, listing and steering experiments and runs."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from normlab.client.base import BaseClient, FilePath, Origin, segment
from normlab.client.waiting import until_finished
from normlab.comparison import Summary
from normlab.schema.answers import (
    Experiment,
    ExperimentOverview,
    Page,
    Run,
    Validation,
    Worker,
)
from normlab.schema.listings import Listing
from normlab.spec import Spec
from normlab.spec.writing import as_given

TagList = str | Sequence[str]
SpecSource = Spec | Mapping[str, Any] | FilePath | bytes
"""A spec, the path of its YAML or JSON file, or that file's content."""


class Experiments(BaseClient):
    def validate(self, spec: SpecSource) -> Validation:
        """Check a spec as submitting it would, and queue nothing."""
        return self._connection.ask(Validation, "POST", "/experiments/validate", content=_content(spec))

    def submit(self, spec: SpecSource, *, idempotency_key: str | None = None) -> Experiment:
        """Queue a spec's runs. Sent again with the same key, it is queued only once."""
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else None
        return self._connection.ask(
            Experiment, "POST", "/experiments", content=_content(spec), headers=headers
        )

    def compare(
        self,
        dataset: str,
        *,
        batch_sizes: Sequence[int] = (),
        pretrained: str | None = None,
        patch: Mapping[str, Any] | None = None,
    ) -> Experiment:
        """Queue an experiment that tunes every norm that suits a dataset. Its summary recommends one."""
        question = {"batch_sizes": list(batch_sizes), "pretrained": pretrained, "patch": dict(patch or {})}
        return self._connection.ask(
            Experiment, "POST", f"/datasets/{segment(dataset)}/compare", json=question
        )

    def train(self, dataset: str, *, patch: Mapping[str, Any] | None = None) -> Experiment:
        """Queue a run of the default model for a dataset. `patch` changes its spec, by dotted paths."""
        return self._connection.ask(
            Experiment, "POST", f"/datasets/{segment(dataset)}/train", json={"patch": dict(patch or {})}
        )

    def wait(
        self,
        experiment_id: int,
        *,
        timeout: float = math.inf,
        on_update: Callable[[Experiment], None] | None = None,
    ) -> Experiment:
        """The experiment, once each of its runs has succeeded, failed or been cancelled.

        It waits through a restart of the service, and raises `TimeoutError` after `timeout` seconds.
        """
        name = f"Experiment {experiment_id}"
        return until_finished(lambda: self.experiment(experiment_id), name, timeout, on_update)

    def experiment(self, experiment_id: int) -> Experiment:
        """An experiment with its runs."""
        return self._get(Experiment, f"/experiments/{experiment_id}")

    def experiments(
        self,
        *,
        search: str | None = None,
        status: str | Sequence[str] = (),
        tag: str | Sequence[str] = (),
        limit: int | None = None,
        **origin: Unpack[Origin],
    ) -> Listing[ExperimentOverview]:
        """The newest first. `search` is a part of the name."""
        return self._list(
            Page[ExperimentOverview], "/experiments", limit, search=search, status=status, tag=tag, **origin
        )

    def summary(
        self,
        experiment_id: int,
        *,
        compare: str | Sequence[str] = (),
        best: str | Sequence[str] = (),
        separate: str | Sequence[str] = (),
    ) -> Summary:
        """Which variant to use, and why. The lists name parameters, to give them another role."""
        path = f"/experiments/{experiment_id}/summary"
        return self._get(Summary, path, compare=compare, best=best, separate=separate)

    def update_experiment(
        self,
        experiment_id: int,
        *,
        name: str | None = None,
        notes: str | None = None,
        tags: TagList | None = None,
        add_tags: TagList = (),
        remove_tags: TagList = (),
        priority: int | None = None,
    ) -> Experiment:
        """Rename, tag or annotate it, as `update_run` does a run."""
        changes = _label_changes(name, notes, priority, tags=tags, add_tags=add_tags, remove_tags=remove_tags)
        return self._connection.ask(Experiment, "PATCH", f"/experiments/{experiment_id}", content=changes)

    def cancel_experiment(self, experiment_id: int) -> Experiment:
        """Cancel whichever of its runs are not finished."""
        return self._connection.ask(Experiment, "POST", f"/experiments/{experiment_id}/cancel")

    def delete_experiment(self, experiment_id: int) -> None:
        """Move it to the trash with its runs."""
        self._connection.send("DELETE", f"/experiments/{experiment_id}")

    def run(self, run_id: int) -> Run:
        """A run's status, progress and results."""
        return self._get(Run, f"/runs/{run_id}")

    def runs(
        self,
        *,
        experiment: int | None = None,
        status: str | Sequence[str] = (),
        dataset: str | None = None,
        tag: str | Sequence[str] = (),
        order_by: str = "-id",
        limit: int | None = None,
        **origin: Unpack[Origin],
    ) -> Listing[Run]:
        """The newest first, or with `order_by="val_rank"` the best first within each dataset and metric."""
        filters = {"experiment": experiment, "status": status, "dataset": dataset, "tag": tag}
        return self._list(Page[Run], "/runs", limit, order_by=order_by, **filters, **origin)

    def update_run(
        self,
        run_id: int,
        *,
        name: str | None = None,
        notes: str | None = None,
        tags: TagList | None = None,
        add_tags: TagList = (),
        remove_tags: TagList = (),
        priority: int | None = None,
    ) -> Run:
        """Name, tag, annotate or prioritize a run. `tags` replaces all that it has; the rest stays."""
        changes = _label_changes(name, notes, priority, tags=tags, add_tags=add_tags, remove_tags=remove_tags)
        return self._connection.ask(Run, "PATCH", f"/runs/{run_id}", content=changes)

    def cancel_run(self, run_id: int) -> Run:
        """End a run for good. It keeps what it logged."""
        return self._connection.ask(Run, "POST", f"/runs/{run_id}/cancel")

    def pause_run(self, run_id: int) -> Run:
        """Save a run's state after its current step, and free its worker."""
        return self._connection.ask(Run, "POST", f"/runs/{run_id}/pause")

    def resume_run(self, run_id: int) -> Run:
        """Queue a paused run again."""
        return self._connection.ask(Run, "POST", f"/runs/{run_id}/resume")

    def rerun(self, run_id: int, patch: Mapping[str, Any] | None = None) -> Experiment:
        """Queue a run's spec as a new experiment, with a patch such as the `fix` of a finding."""
        content = _content({"patch": dict(patch or {})})
        return self._connection.ask(Experiment, "POST", f"/runs/{run_id}/rerun", content=content)

    def continue_run(
        self,
        run_id: int,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        ref: str = "last",
        patch: Mapping[str, Any] | None = None,
    ) -> Experiment:
        """Queue a run that starts from a finished run's checkpoint, and trains for so much more."""
        content = _content({"epochs": epochs, "steps": steps, "ref": ref, "patch": dict(patch or {})})
        return self._connection.ask(Experiment, "POST", f"/runs/{run_id}/continue", content=content)

    def delete_run(self, run_id: int) -> None:
        """Move it to the trash."""
        self._connection.send("DELETE", f"/runs/{run_id}")

    def workers(self) -> list[Worker]:
        """The workers that are alive."""
        return self._get(Page[Worker], "/workers").items


def _content(spec: SpecSource) -> bytes:
    if isinstance(spec, Spec):
        return as_given(spec).encode()
    if isinstance(spec, Mapping):
        return json.dumps(dict(spec)).encode()
    return spec if isinstance(spec, bytes) else Path(spec).read_bytes()


def _label_changes(
    name: str | None, notes: str | None, priority: int | None, **tag_lists: TagList | None
) -> bytes:
    lists = {
        key: [tags] if isinstance(tags, str) else list(tags)
        for key, tags in tag_lists.items()
        if tags is not None
    }
    return json.dumps(
        {"name": name, "notes": notes, **lists} | ({} if priority is None else {"priority": priority})
    ).encode()
