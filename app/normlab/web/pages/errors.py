"""Shows a browser the API's own answer to an error, as a page."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response

from normlab.answers import Problem
from normlab.web.pages.rendering import render
from normlab.web.problems import MEDIA_TYPE

Handler = Callable[[Request, Exception], Awaitable[Response]]


def show_errors_as_pages(app: FastAPI) -> None:
    for kind, handler in list(app.exception_handlers.items()):
        app.add_exception_handler(kind, _as_page(handler))  # type: ignore[arg-type]


def _as_page(answer_as_problem: Handler) -> Handler:
    async def answer(request: Request, error: Exception) -> Response:
        response = await answer_as_problem(request, error)
        if response.media_type != MEDIA_TYPE or not _wants_a_page(request):
            return response
        problem = Problem.model_validate_json(bytes(response.body))
        return render(request, "error.html", problem, problem.status)

    return answer


def _wants_a_page(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/api/")
