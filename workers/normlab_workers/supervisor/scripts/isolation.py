"""Whether this worker can keep scripts away from the service, which it finds out by trying."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from normlab.schema.scripts import ScriptsFrom
from normlab.service.context import Service
from normlab.service.data_folder import DATABASES, FOLDERS, TOKEN_FILE
from normlab_workers.supervisor.scripts.process import ScriptProcess
from normlab_workers.supervisor.scripts.variables import base_variables
from normlab_workers.supervisor.scripts.workspace import new_workspace, prepare_root

logger = logging.getLogger(__name__)

_PROBE = """
import os, sys, normlab, pydantic
if "CapPrm:\\t0000000000000000" not in open("/proc/self/status").read():
    sys.exit("it keeps the worker's capabilities")
for path in sys.argv[1:]:
    if os.access(path, os.X_OK if os.path.isdir(path) else os.R_OK):
        sys.exit(f"any user can read {path}; close it with chmod go= {path}")
"""


@dataclass(frozen=True)
class Sandbox:
    root: Path
    isolates: bool

    @classmethod
    def arrange(cls, service: Service) -> Self:
        root = prepare_root(service.settings)
        if obstacle := _obstacle(service, root):
            logger.warning(
                "Scripts will run as this worker's own user, so it takes only administrators': %s", obstacle
            )
        return cls(root, isolates=not obstacle)

    @property
    def scripts_from(self) -> ScriptsFrom:
        return "members" if self.isolates else "admins"


def _obstacle(service: Service, root: Path) -> str | None:
    private = [service.settings.data_dir / name for name in (*FOLDERS, *DATABASES, TOKEN_FILE)]
    private += [*service.storage.local_folders(), Path(".env").absolute()]
    try:
        with new_workspace(root, as_other_user=True) as space:
            variables = base_variables(space, None)
            space.give(*space.own_folders)
            probe = ScriptProcess(space, [sys.executable, "-c", _PROBE, *map(str, private)], variables)
            probe.ended.wait()
    except OSError as error:
        return f"it cannot act as another user ({error.strerror or error})"
    return None if probe.status == 0 else " ".join(list(probe.last_lines)[-1:]) or "the check was killed"
