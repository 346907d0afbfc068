"""`normlab.track`: from its arguments and the environment to a run."""

import os
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from normlab.client.connection import Connection
from normlab.client.redaction import Redactor
from normlab.client.spool import spool_root
from normlab.diagnosis.measuring.norms import unwrap
from normlab.errors import Invalid
from normlab.tracking import surroundings
from normlab.tracking.requests import make_request
from normlab.tracking.run import TrackedRun

TIMEOUT_SECONDS = 120


def track(
    model: nn.Module,
    name: str | None = None,
    *,
    parameters: Any = None,
    seed: int | None = None,
    total_steps: int | None = None,
    rank_by: str | None = None,
    higher_is_better: bool | None = None,
    run_name: str | None = None,
    tags: str | Sequence[str] = (),
    notes: str = "",
    url: str | None = None,
    token: str | None = None,
    offline: bool | None = None,
    spool_dir: str | os.PathLike[str] | None = None,
) -> TrackedRun:
    """Starts a run that you train yourself. Use it in a `with` block, or call its `finish`.

    In a script that a worker runs, it is the queued run, which keeps its own name, parameters and seed.

    name: of its experiment, which all runs with this name share. By default the model's class.
    parameters: a mapping, dataclass or argparse namespace. Runs with equal ones are seeds of one variant.
        Credentials among them are hidden.
    seed: only recorded. By default the parameter `seed`, or 0.
    total_steps: for the progress bar, and to space the records of the layers evenly.
    rank_by: the series whose best value is the run's score. By default a validation series, chosen by name.
    higher_is_better: of `rank_by`. By default true, unless its name says that it is a loss or an error.
    url, token: by default NORMLAB_URL and NORMLAB_TOKEN.
    offline: only write to the spool, for `normlab sync` to send. By default NORMLAB_OFFLINE.
    spool_dir: where records wait. By default NORMLAB_SPOOL_DIR, or ~/.normlab/spool.
    """
    if not isinstance(model, nn.Module):
        raise Invalid.at("model", f"must be a torch.nn.Module, not {type(model).__name__}")
    model = unwrap(model)
    redactor = Redactor([token])
    request = make_request(
        redactor,
        name=type(model).__name__ if name is None else name,
        parameters=parameters,
        seed=seed,
        total_steps=total_steps,
        rank_by=rank_by,
        higher_is_better=higher_is_better,
        run_name=run_name,
        tags=[tags] if isinstance(tags, str) else tags,
        notes=notes,
    )
    if surroundings.queued_run_id() is not None:  # Its worker reads the spool.
        offline, spool_dir = True, None
    elif offline is None:
        offline = os.environ.get("NORMLAB_OFFLINE", "").strip().lower() not in ("", "0", "false", "no", "off")
    # Keys sort by time, so `normlab sync` sends runs in the order in which they began.
    folder = spool_root(spool_dir) / f"{request.started_at:%Y%m%d-%H%M%S}-{uuid.uuid4().hex}"
    connect = None if offline else partial(Connection, url, token, TIMEOUT_SECONDS)
    return TrackedRun(model, request, folder, connect, redactor)
