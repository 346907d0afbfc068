"""What a run's page shows of a script: its command, its files and its images."""

import shlex
from dataclasses import dataclass
from pathlib import PurePosixPath

from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.service.store.tables import Output, Run
from normlab.spec.script import ScriptSpec
from normlab.web.api.scripts import IMAGE_TYPES

MOST_FILES, MOST_IMAGES = 200, 12


@dataclass(frozen=True)
class Picture:
    title: str
    output: Output


@dataclass(frozen=True)
class ScriptView:
    command: str
    files: list[Output]
    files_left_out: int
    pictures: list[Picture]


def script_view(session: Session, run: Run) -> ScriptView:
    outputs = sorted(session.scalars(select(Output).filter_by(run_id=run.id)), key=lambda each: each.name)
    pictures = {}
    for output in outputs:
        path = PurePosixPath(output.name)
        if path.suffix.lower() in IMAGE_TYPES:
            # Of what `log_image` wrote under one name, only the latest.
            is_logged = len(path.parts) == 3 and path.parts[0] == "images" and path.stem.isdecimal()
            title = f"{path.parent.name}, step {int(path.stem):,}" if is_logged else output.name
            pictures[path.parent if is_logged else path] = Picture(title, output)
    outputs.sort(key=lambda each: each.name.count("/"))
    return ScriptView(
        command=shlex.join(ScriptSpec.model_validate(run.spec).arguments()),
        files=outputs[:MOST_FILES],
        files_left_out=len(outputs[MOST_FILES:]),
        pictures=list(pictures.values())[:MOST_IMAGES],
    )
