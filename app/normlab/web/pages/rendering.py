"""Turns a page's context into a response, with the headers that every page carries."""

from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context

from normlab.schema.tags import ADMIN
from normlab.scores.metrics import metrics_in
from normlab.spec import label_point, label_value
from normlab.spec.tasks import TASKS
from normlab.spec.writing import to_yaml
from normlab.text import counted, show_bytes
from normlab.web.access import caller_of
from normlab.web.dependencies import NOBODY
from normlab.web.pages import formats, styles
from normlab.web.pages.assets import STYLE_SHEETS
from normlab.web.proxy import path_prefix

THEME_COOKIE = "normlab_theme"
MOST_COMPARED = 50

# Charts, bars and Swagger UI have style attributes. Scripts have no such exception.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class _Root:
    """The path prefix under which a proxy serves this request. A global, so that macros see it too."""

    def __str__(self) -> str:
        return path_prefix()


def render(request: Request, template: str, page: object = None, status: int = 200) -> HTMLResponse:
    html = _templates.get_template(template).render(
        page=page,
        request=request,
        theme=request.cookies.get(THEME_COOKIE),
        me=caller_of(request) or NOBODY,
    )
    return HTMLResponse(html, status, HEADERS)


@pass_context
def _address_with(context: Context, **changes: str | int | list[int] | None) -> str:
    """This page's address with some of its query changed. None removes a key."""
    request: Request = context["request"]
    kept = [(key, value) for key, value in request.query_params.multi_items() if key not in changes]
    added = [(key, value) for key, value in changes.items() if value is not None]
    return f"{request.url.path}?{urlencode([*kept, *added], doseq=True)}".removesuffix("?")


_templates = Environment(
    loader=PackageLoader("normlab_frontend"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {
    "admin": ADMIN,
    "address_with": _address_with,
    "most_compared": MOST_COMPARED,
    "root": _Root(),
    "style_sheets": STYLE_SHEETS,
    "task_names": list(TASKS),
}
_templates.filters |= {
    "abridged": formats.abridged,
    "ago": formats.ago,
    "capitalized": formats.capitalized,
    "cell": formats.cell,
    "counted": counted,
    "duration": formats.duration,
    "highlighted": formats.highlighted,
    "memory": show_bytes,
    "number": formats.number,
    "percent": formats.percent,
    "quantity": formats.quantity,
    "score": formats.score,
    "with_labels": formats.with_labels,
    "words": formats.words,
    "label_point": label_point,
    "label_value": label_value,
    "metrics_in": metrics_in,
    "norm_style": styles.norm_style,
    "run_style": styles.run_style,
    "yaml": to_yaml,
}
