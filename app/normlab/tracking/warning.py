"""The warning that tracking raises, which points at the user's own code."""

import sys
import traceback
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = (str(Path(__file__).parent.parent), str(Path(torch.__file__).parent))


class TrackingWarning(UserWarning):
    """Something that tracking noticed. A finding's text begins with its code."""


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def warn(message: str) -> None:
    """At the line of the user's own code that led here."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), start=1)
    level = next((level for level, (frame, _) in frames if not is_library(frame)), 1)
    warnings.warn(message, TrackingWarning, stacklevel=level)
