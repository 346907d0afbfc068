"""The parts of the OpenAPI document that FastAPI cannot derive: YAML bodies, problems and the token."""

from typing import Any, get_args

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from normlab.records import RECOMMENDED, CheckpointRef
from normlab.schema.answers import Problem
from normlab.schema.events import Events, TrackingRequest
from normlab.schema.tags import LabelChanges
from normlab.spec import Spec
from normlab.spec.script import ScriptSpec

SCHEMAS = "#/components/schemas/{model}"

SPEC_EXAMPLES = {
    "preset": {
        "summary": "A small convnet with batch norm",
        "value": {"dataset": "digits", "network": {"preset": {"type": "convnet"}}},
    },
    "comparison": {
        "summary": "Two norms at two batch sizes, three seeds each",
        "value": {
            "name": "norms-by-batch-size",
            "dataset": "digits",
            "network": {
                "layers": [
                    {"type": "flatten"},
                    {"type": "linear", "features": 64},
                    {"type": "norm"},
                    {"type": "relu"},
                    {"type": "linear"},
                ]
            },
            "training": {"steps": 500},
            "seeds": [0, 1, 2],
            "sweep": {
                "network.norm": [{"type": "batch_norm"}, {"type": "layer_norm"}],
                "training.batch_size": [4, 64],
            },
        },
    },
}


def _body(schema: dict[str, Any], examples: dict[str, Any]) -> dict[str, Any]:
    content = {"schema": schema, "examples": examples}
    return {
        "requestBody": {
            "required": True,
            "content": {"application/json": content, "application/yaml": content},
        }
    }


SPEC_BODY = _body(
    {"anyOf": [{"$ref": SCHEMAS.format(model=name)} for name in ("Spec", "ScriptSpec")]}, SPEC_EXAMPLES
)
_PATCH = {"patch": {"type": "object", "description": "Dotted paths and their values; null unsets."}}
_LENGTH = {"type": "integer", "minimum": 1, "description": "How many more. The default is as many again."}
_REF = {"enum": [RECOMMENDED, *get_args(CheckpointRef)], "default": "last"}
CONTINUE_BODY = _body(
    {
        "type": "object",
        "properties": {"epochs": _LENGTH, "steps": _LENGTH, "ref": _REF, **_PATCH},
        "additionalProperties": False,
    },
    {"longer": {"summary": "Ten more epochs", "value": {"epochs": 10}}},
)
RERUN_BODY = _body(
    {"type": "object", "properties": _PATCH, "additionalProperties": False},
    {"momentum": {"summary": "Another momentum", "value": {"patch": {"network.norm.momentum": 0.1}}}},
)


_JSON_SHAPES: list[type[BaseModel]] = []


def json_request(shape: type[BaseModel], /, **example: Any) -> dict[str, Any]:
    """For a route that takes a `json_body`."""
    _JSON_SHAPES.append(shape)
    content = {"schema": {"$ref": SCHEMAS.format(model=shape.__name__)}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


LABELS_BODY = json_request(LabelChanges, name="baseline", add_tags=["paper"])
TRACKING_BODY = json_request(TrackingRequest, name="unet", parameters={"lr": 0.003}, seed=1)
EVENTS_BODY = json_request(
    Events,
    events=[
        {"kind": "progress", "step": 2, "series": {"train/loss": {"steps": [1, 2], "values": [2.3, 1.9]}}},
        {"kind": "end", "status": "succeeded"},
    ],
)
BINARY_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


def complete_openapi(app: FastAPI, *, needs_token: bool) -> None:
    derive = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is not None:
            return app.openapi_schema
        document = derive()
        _, definitions = models_json_schema(
            [(Spec, "validation"), (ScriptSpec, "validation"), (Problem, "serialization")],
            ref_template=SCHEMAS,
        )
        components = document["components"]
        _, bodies = models_json_schema(
            [(shape, "validation") for shape in _JSON_SHAPES], ref_template=SCHEMAS
        )
        schemas = bodies["$defs"] | components["schemas"] | definitions["$defs"]
        components["schemas"] = dict(sorted(schemas.items()))
        _describe_event_streams_as_text(document)
        _describe_unreadable_bodies(document)
        _leave_forms_empty(document)
        if needs_token:
            components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"token": []}]
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _describe_event_streams_as_text(document: dict[str, Any]) -> None:
    """FastAPI gives them an `itemSchema`, which OpenAPI 3.1 does not allow."""
    for operations in document["paths"].values():
        content = operations.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        if "text/event-stream" in content:
            content["text/event-stream"] = {"schema": {"type": "string"}}


def _describe_unreadable_bodies(document: dict[str, Any]) -> None:
    """A broken form, or a body that breaks off, is refused before any route sees it."""
    for operation in (each for operations in document["paths"].values() for each in operations.values()):
        if "requestBody" in operation:
            operation["responses"]["400"] = operation["responses"]["422"] | {"description": "Bad Request"}


def _leave_forms_empty(document: dict[str, Any]) -> None:
    """Without an example, Swagger UI fills each field in with "string" or 0, and sends that."""
    for operation in (each for operations in document["paths"].values() for each in operations.values()):
        if form := operation.get("requestBody", {}).get("content", {}).get("multipart/form-data"):
            name = form["schema"].get("$ref", "").rpartition("/")[2]
            for field in document["components"]["schemas"].get(name, form["schema"])["properties"].values():
                field["examples"] = [field.get("default") or ([] if field.get("type") == "array" else "")]
