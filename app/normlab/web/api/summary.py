"""The route that compares the points of a sweep."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from normlab.errors import NotFound
from normlab.service.describe import summary_of
from normlab.service.store.experiments import find_experiment
from normlab.summary import Summary, to_csv
from normlab.web.dependencies import Reading, RowId
from normlab.web.problems import problems

router = APIRouter(prefix="/experiments", tags=["Experiments"])


@router.get(
    "/{experiment_id}/summary",
    response_model=Summary,
    responses={200: {"content": {"text/csv": {}}}} | problems(NotFound),
)
def get_summary(
    experiment_id: RowId,
    session: Reading,
    form: Annotated[Literal["json", "csv"], Query(alias="format")] = "json",
) -> Summary | Response:
    """Each sweep point's scores over its seeds, and which norms are best under each condition."""
    summary = summary_of(find_experiment(session, experiment_id))
    if form == "json":
        return summary
    disposition = f'attachment; filename="experiment-{experiment_id}-summary.csv"'
    return Response(to_csv(summary), headers={"Content-Disposition": disposition}, media_type="text/csv")
