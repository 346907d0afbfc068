"""Scripts and style sheets. All come from this service, so the dashboard needs no internet."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

router = APIRouter()

STATIC = Path(str(files("normlab_frontend") / "static"))
STYLE_SHEETS = ("tokens", "base", "frame", "controls", "data", "charts", "pages", "predict")


class RevalidatedFiles(StaticFiles):
    """Browsers ask before they reuse a file, so an upgrade never mixes old modules with new ones."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


@router.get("/login.css")
def get_login_style() -> Response:
    """In one piece, because /static is closed until the reader has logged in."""
    sheets = [(STATIC / "css" / f"{name}.css").read_bytes() for name in (*STYLE_SHEETS, "login")]
    return Response(b"\n".join(sheets), headers={"Cache-Control": "no-cache"}, media_type="text/css")
