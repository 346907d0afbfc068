"""What an upload says about a model, and what the API answers."""

import re
from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field, field_validator

from normlab.records import Record
from normlab.spec.architecture import TIMM_NAME, TimmName
from normlab.spec.base import Number, Pixels, Positive

_HUB_PREFIX = re.compile(r"^(hf[-_]hub:|https://huggingface\.co/)?timm/", re.IGNORECASE)


class ModelOptions(BaseModel):
    """Whatever is left out is as timm has it for the architecture."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    architecture: TimmName
    """timm's name for it, such as resnet18. A tag, as in resnet18.a1_in1k, picks that model's defaults."""
    image_size: Pixels | None = None
    """The side of the images that it was trained on."""
    mean: list[Number] | None = Field(default=None, min_length=3, max_length=3)
    """What its training subtracted from red, green and blue, which run from 0 to 1."""
    std: list[Positive] | None = Field(default=None, min_length=3, max_length=3)
    """What its training then divided them by."""

    @field_validator("architecture", mode="before")
    @classmethod
    def _as_timm_spells_it(cls, typed: object) -> object:
        """People also write ResNet18, or copy the name of a repository on the Hub."""
        if not isinstance(typed, str):
            return typed
        name, dot, tag = _HUB_PREFIX.sub("", typed.strip()).partition(".")
        if not re.fullmatch(TIMM_NAME, spelled := re.sub("[ -]", "_", name.lower()) + dot + tag):
            raise ValueError("must be timm's name for an architecture, such as resnet18 or resnet18.a1_in1k")
        return spelled


class Model(Record):
    name: str
    architecture: str
    """As timm calls it."""
    image_size: int
    """Its own, which `network.image_size` overrides."""
    mean: list[float]
    std: list[float]
    parameter_count: int
    """Without the head, which every run replaces."""
    batch_norms: int
    has_trained_statistics: bool
    """False if it has no batch norm, or their running statistics are still the initial ones."""
    size: int
    """Of its file, in bytes."""
    content_hash: str
    """SHA-256 of its file."""
    owner: str = "admin"
    created_at: datetime
    damaged: bool = False
    """Its stored file failed its latest check. Uploading the same weights under this name repairs it."""
