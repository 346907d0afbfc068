"""Downloads one of timm's models from the Hugging Face Hub: its weights and settings, and never any code."""

import json
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from pydantic import ValidationError

from normlab.errors import Forbidden, Invalid, NotFound, Unavailable
from normlab.pretrained.description import ModelOptions
from normlab.pretrained.extra import require_timm
from normlab.pretrained.weights import check_format


def default_name(repository: str) -> str:
    return repository.rpartition("/")[2]


def download(repository: str) -> tuple[Path, ModelOptions]:
    """The weights, in the Hub's own cache. A name without an owner is one of timm's."""
    require_timm("on this machine")
    repository = repository if "/" in repository else f"timm/{repository}"
    options = read_config(_download(repository, "config.json").read_bytes(), repository)
    for anew in (False, True):  # The cache would keep a damaged file for ever.
        with suppress(Invalid):
            check_format(weights := _download(repository, "model.safetensors", anew=anew))
            return weights, options
    raise Unavailable(f"model.safetensors of {repository} arrived damaged twice. Try again later.")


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


def _download(repository: str, file: str, *, anew: bool = False) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, force_download=anew))
    except errors.HFValidationError:
        raise Invalid.at(repository, "is not a model's name, such as timm/resnet18.a1_in1k") from None
    except errors.RemoteEntryNotFoundError:
        raise NotFound(
            f"{repository} has no {file}. Only timm's models in safetensors can be read."
        ) from None
    except errors.GatedRepoError:
        raise Forbidden(f"{repository} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        tag = "" if "." in repository else " timm's names end in a tag, as timm/resnet18.a1_in1k does."
        raise NotFound(f"The Hub has no model {repository}, or it needs a token in HF_TOKEN.{tag}") from None
    except Exception as error:  # Its HTTP library and its Xet client each raise kinds of their own.
        raise Unavailable(f"Cannot download {file} of {repository}: {_cause_of(error)}") from None


def _cause_of(error: BaseException) -> str:
    """The library blames the connection for any failure to look a file up, and chains the true cause."""
    from huggingface_hub import errors

    if not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__ or error
    if not isinstance(error, errors.HfHubHTTPError):
        first_line = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
        return f"{first_line}. Check the connection, and try again."
    if (status := error.response.status_code) == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            "the Hub is limiting your requests (429). Wait some minutes, or set HF_TOKEN for a higher limit."
        )
    remedy = (
        "Try again later" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "Check HF_TOKEN and HF_ENDPOINT"
    )
    return f"the Hub answered {status} {error.response.reason_phrase}. {remedy}."
