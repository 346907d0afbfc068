"""What every part of a spec is made of: one base model, and values that databases and torch can hold."""

import difflib
from collections.abc import Iterable
from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38
# One slip in five letters.
_LIKELY_SIMILARITY = 0.8
_SHORTEST_STEM = 4

Shape = tuple[int, ...]
"""One sample's: (features,) or (channels, height, width)."""


class SpecModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, given: object) -> object:
        """YAML reads a key with nothing after it as null. Unless the field takes null, it is not given."""
        if not isinstance(given, dict) or None not in given.values():
            return given
        fields = cls.model_fields
        return {
            key: value
            for key, value in given.items()
            if value is not None or key not in fields or NoneType in get_args(fields[key].annotation)
        }


def _refuse_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def fold(value: object) -> object:
    """A keyword of the spec, in whichever letter case it was typed."""
    return value.strip().lower() if isinstance(value, str) else value


NoBoolean = BeforeValidator(_refuse_booleans)
AnyCase = BeforeValidator(fold)

Count = Annotated[int, Field(ge=1, le=INT32_MAX), NoBoolean]
CountOrZero = Annotated[int, Field(ge=0, le=INT32_MAX), NoBoolean]
Pixels = Annotated[int, Field(ge=1, le=1024), NoBoolean]
PixelsOrZero = Annotated[int, Field(ge=0, le=1024), NoBoolean]
Number = Annotated[float, Field(ge=-FLOAT32_MAX, le=FLOAT32_MAX, allow_inf_nan=False), NoBoolean]
Positive = Annotated[float, Field(gt=0, le=FLOAT32_MAX, allow_inf_nan=False), NoBoolean]
NonNegative = Annotated[float, Field(ge=0, le=FLOAT32_MAX, allow_inf_nan=False), NoBoolean]
Fraction = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), NoBoolean]
ProperFraction = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False), NoBoolean]


def typed(default: str | None = None) -> BeforeValidator:
    """Reads `relu` as `{type: relu}`, and fills in a `type` that was left out."""

    def spell_out(value: object) -> object:
        if isinstance(value, str):
            return {"type": fold(value)}
        if isinstance(value, dict) and (tag := value.get("type", default)) is not None:
            return {**value, "type": fold(tag)}
        return value

    return BeforeValidator(spell_out)


def models_in(annotation: Any) -> list[type[SpecModel]]:
    """The models that a field can hold, through its lists and unions."""
    if isinstance(annotation, type) and issubclass(annotation, SpecModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in models_in(argument)]


def tag_of(model: type[SpecModel]) -> str:
    return str(model.model_fields["type"].default)


def nearest(word: str, known: Iterable[str]) -> str | None:
    """What was likely meant: it is spelt almost alike, or has the same letters, or the same beginning."""
    typed, names = _letters(word[:100]), {_letters(name): name for name in known}
    alike = (
        *difflib.get_close_matches(typed, names, n=1, cutoff=_LIKELY_SIMILARITY),
        *(name for name in names if len(name) == len(typed) and sorted(name) == sorted(typed)),
        *sorted(
            (name for name in names if _begin_alike(name, typed)),
            key=lambda name: abs(len(name) - len(typed)),
        ),
    )
    return names[alike[0]] if alike else None


def _letters(word: str) -> str:
    return word.lower().replace("_", "").replace("-", "").replace(" ", "")


def _begin_alike(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other), key=len)
    return len(shorter) >= _SHORTEST_STEM and longer.startswith(shorter)


def show_shape(shape: Shape) -> str:
    return "×".join(map(str, shape))
