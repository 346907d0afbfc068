"""Shows a browser the API's own answer to an error, as a page."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from normlab.errors import NotFound
from normlab.schema.answers import Problem
from normlab.web.pages.rendering import render
from normlab.web.problems import MEDIA_TYPE, problem_response
from normlab.web.proxy import route_path

Handler = Callable[[Request, Exception], Awaitable[Response]]


def show_errors_as_pages(app: FastAPI) -> None:
    for kind, handler in list(app.exception_handlers.items()):
        app.add_exception_handler(kind, _as_page(handler))  # type: ignore[arg-type]


def _as_page(answer_as_problem: Handler) -> Handler:
    async def answer(request: Request, error: Exception) -> Response:
        response = await answer_as_problem(request, error)
        if response.media_type != MEDIA_TYPE or not _wants_a_page(request):
            return response
        if _names_no_page(error):
            response = problem_response(NotFound("There is no page at this address."))
        problem = Problem.model_validate_json(bytes(response.body))
        return render(request, "error.html", problem, problem.status)

    return answer


def _names_no_page(error: Exception) -> bool:
    if isinstance(error, RequestValidationError):
        return any(fault["loc"][0] == "path" for fault in error.errors())
    return isinstance(error, HTTPException) and error.status_code == NotFound.status


def _wants_a_page(request: Request) -> bool:
    is_for_api = route_path(request.scope).startswith("/api/")
    return "text/html" in request.headers.get("accept", "") and not is_for_api
