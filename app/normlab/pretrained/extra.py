"""timm is optional."""

import importlib.util

from normlab.errors import Conflict


def missing_timm(where: str) -> str | None:
    """What to tell the user, if it is not installed."""
    if importlib.util.find_spec("timm") is not None:
        return None
    return f"Pretrained models need timm. Run `pip install 'normlab[pretrained]'` {where}."


def require_timm(where: str) -> None:
    if advice := missing_timm(where):
        raise Conflict(advice)
