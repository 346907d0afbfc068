"""Downloads one of timm's models from the Hugging Face Hub: its weights and settings, and never any code."""

import json
from pathlib import Path

from pydantic import ValidationError

from normlab.errors import Invalid, NotFound, Unavailable
from normlab.pretrained.description import ModelOptions
from normlab.pretrained.extra import require_timm


def default_name(repository: str) -> str:
    return repository.rpartition("/")[2]


def download(repository: str) -> tuple[Path, ModelOptions]:
    """The weights, in the Hub's own cache. A name without an owner is one of timm's."""
    require_timm("on this machine")
    repository = repository if "/" in repository else f"timm/{repository}"
    options = read_config(_download(repository, "config.json").read_bytes(), repository)
    return _download(repository, "model.safetensors"), options


def read_config(content: bytes, repository: str) -> ModelOptions:
    try:
        config = json.loads(content)
        inputs = config["pretrained_cfg"]
        options = ModelOptions(
            architecture=config["architecture"],
            image_size=inputs["input_size"][-1],
            mean=inputs["mean"],
            std=inputs["std"],
        )
    except (ValidationError, ValueError, LookupError, TypeError):
        raise Invalid.at(
            repository, "is not a timm model for RGB images; those are named like timm/resnet18.a1_in1k"
        ) from None
    if config.get("model_args"):
        raise Invalid.at(
            repository, f"changes {options.architecture} with model_args, which is not supported"
        )
    return options


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except errors.HFValidationError:
        raise Invalid.at(repository, "is not a model's name, such as timm/resnet18.a1_in1k") from None
    except errors.RemoteEntryNotFoundError:
        raise NotFound(
            f"{repository} has no {file}. Only timm's models in safetensors can be read."
        ) from None
    except errors.RepositoryNotFoundError:
        raise NotFound(f"The Hub has no model {repository}, or it needs a token in HF_TOKEN.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise Unavailable(f"Cannot download {file} of {repository}: {error}") from None
