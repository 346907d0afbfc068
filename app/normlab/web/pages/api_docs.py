"""Swagger UI, from fastapi-offline's files and under the dashboard's content security policy."""

from fastapi import APIRouter, Request, Response

from normlab.web.pages.rendering import render

router = APIRouter()


@router.get("/docs")
def show_api_docs(request: Request) -> Response:
    return render(request, "api_docs.html")
