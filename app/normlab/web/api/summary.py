"""The route that compares the points of a sweep."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from normlab.comparison import RoleRequest, Summary, to_csv
from normlab.errors import NotFound
from normlab.service.store.experiments import find_experiment
from normlab.service.summaries import summary_of
from normlab.web.dependencies import Reading, RowId
from normlab.web.problems import problems

router = APIRouter(prefix="/experiments", tags=["Experiments"])


class SummaryQuery(RoleRequest):
    form: Literal["json", "csv"] = Field(default="json", alias="format")


@router.get(
    "/{experiment_id}/summary",
    response_model=Summary,
    responses={200: {"content": {"text/csv": {}}}} | problems(NotFound),
)
def get_summary(
    experiment_id: RowId,
    session: Reading,
    query: Annotated[SummaryQuery, Query()],
) -> Summary | Response:
    """Each sweep point's scores over its seeds, and which variant to use."""
    summary = summary_of(session, find_experiment(session, experiment_id), query)
    if query.form == "json":
        return summary
    disposition = f'attachment; filename="experiment-{experiment_id}-summary.csv"'
    return Response(to_csv(summary), headers={"Content-Disposition": disposition}, media_type="text/csv")
