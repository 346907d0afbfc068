"""Every error leaves as RFC 9457 problem+json."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from normlab.errors import DISK_FULL, Invalid, NormlabError, Unavailable
from normlab.schema.answers import Problem
from normlab.service.store.database import OUTAGES, describe_outage

logger = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"


def problems(*errors: type[NormlabError]) -> dict[int | str, dict[str, Any]]:
    """A route's errors, as OpenAPI lists them."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {error.status: {"description": error.title, "content": content} for error in errors}


def problem_response(error: NormlabError, headers: Mapping[str, str] | None = None) -> Response:
    faults = error.faults if isinstance(error, Invalid) else []
    return _respond(
        Problem(title=error.title, status=error.status, detail=str(error), errors=faults), headers
    )


def outage_response(error: Exception) -> Response:
    logger.warning("The database is unavailable: %s", describe_outage(error))
    message = "The database is unreachable, busy or out of space. The server's log says which."
    return problem_response(Unavailable(message), {"Retry-After": "2"})


def _respond(problem: Problem, headers: Mapping[str, str] | None) -> Response:
    return Response(problem.model_dump_json(), problem.status, headers, MEDIA_TYPE)


def answer_errors_as_problems(app: FastAPI) -> None:
    @app.exception_handler(NormlabError)
    async def ours(_: Request, error: NormlabError) -> Response:
        return problem_response(error)

    @app.exception_handler(HTTPException)
    async def routing(_: Request, error: HTTPException) -> Response:
        title = HTTPStatus(error.status_code).phrase
        return _respond(Problem(title=title, status=error.status_code, detail=error.detail), error.headers)

    @app.exception_handler(RequestValidationError)
    async def parameters(_: Request, error: RequestValidationError) -> Response:
        # FastAPI's own answer echoes the input, and fails on a NaN or a lone surrogate in it.
        return problem_response(Invalid.from_validation(error.errors(), skip=1))

    @app.exception_handler(ClientDisconnect)
    async def gone(_request: Request, _error: ClientDisconnect) -> Response:
        detail = "The connection closed before the end of the request."
        return _respond(Problem(title=HTTPStatus.BAD_REQUEST.phrase, status=400, detail=detail), None)

    async def outage(_: Request, error: Exception) -> Response:
        return outage_response(error)

    for kind in OUTAGES:
        app.add_exception_handler(kind, outage)

    @app.exception_handler(Exception)
    async def unforeseen(_: Request, error: Exception) -> Response:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            return problem_response(Unavailable("The server's disk is full."))
        return problem_response(NormlabError("Something went wrong in the server. Its log has the cause."))
