"""Scripts and style sheets. All come from this service, so the dashboard needs no internet."""

import gzip
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Header, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

router = APIRouter()

STATIC = Path(str(files("normlab_frontend") / "static"))
PLOTLY_ADDRESS = f"/plotly-{version('plotly')}.js"
STYLE_SHEETS = ("tokens", "base", "frame", "controls", "data", "pages", "predict")


class RevalidatedFiles(StaticFiles):
    """Browsers ask before they reuse a file, so an upgrade never mixes old modules with new ones."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


@router.get(PLOTLY_ADDRESS)
def get_plotly(accept_encoding: Annotated[str, Header()] = "") -> Response:
    headers = {"Cache-Control": "private, max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    if "gzip" not in accept_encoding:
        return Response(_plotly(), headers=headers, media_type="text/javascript")
    headers["Content-Encoding"] = "gzip"
    return Response(_compressed_plotly(), headers=headers, media_type="text/javascript")


@router.get("/login.css")
def get_login_style() -> Response:
    """In one piece, because /static is closed until the reader has logged in."""
    sheets = [(STATIC / "css" / f"{name}.css").read_bytes() for name in (*STYLE_SHEETS, "login")]
    return Response(b"\n".join(sheets), headers={"Cache-Control": "no-cache"}, media_type="text/css")


def _plotly() -> bytes:
    # Found without importing the package, of which only this file is used.
    package = find_spec("plotly")
    assert package is not None
    return (Path(str(package.origin)).parent / "package_data" / "plotly.min.js").read_bytes()


@cache
def _compressed_plotly() -> bytes:
    return gzip.compress(_plotly(), compresslevel=4)
