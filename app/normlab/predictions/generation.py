"""What is asked of a language model, and what it answers."""

import secrets

from pydantic import BaseModel, ConfigDict, Field


class Generation(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    prompt: str = Field(default="", max_length=100_000)
    """The text to continue. Without one, the model starts a new line."""
    length: int = Field(default=500, ge=1, le=10_000)
    """How many characters to add."""
    temperature: float = Field(default=0.8, ge=0, le=100)
    """1 draws by the model's own probabilities, less favours the likelier, and 0 takes the likeliest."""
    top_k: int | None = Field(default=None, ge=1)
    """Draw only among so many of the likeliest characters."""
    seed: int = Field(default_factory=lambda: secrets.randbelow(2**31), ge=0, lt=2**63)
    """The same seed gives the same text. Default: a new one each time."""


class Generated(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    text: str
    """The prompt and its continuation."""
    seed: int
    """The one that was used."""
