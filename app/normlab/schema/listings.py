"""The lists and dictionaries that a `Client` returns. They are ordinary ones, and tables as well."""

from typing import TypeVar

from pydantic import BaseModel

from normlab.frames import Row, Tabular, flatten, html_table
from normlab.records import Series
from normlab.schema.answers import ExperimentOverview, Run

Item = TypeVar("Item", bound=BaseModel)


class Listing(list[Item], Tabular):
    """A row for each item."""

    def to_rows(self) -> list[Row]:
        return [
            item.to_row() if isinstance(item, Run | ExperimentOverview) else flatten(item.model_dump())
            for item in self
        ]


class SeriesByName(dict[str, Series], Tabular):
    """A row for each point: `name`, `step` and `value`."""

    def to_rows(self) -> list[Row]:
        return [
            {"name": name, "step": step, "value": value}
            for name, series in self.items()
            for step, value in zip(series.steps, series.values, strict=True)
        ]

    def overview(self) -> list[Row]:
        return [
            {
                "name": name,
                "points": len(each.steps),
                "last step": each.steps[-1],
                "last value": each.values[-1],
            }
            for name, each in self.items()
        ]

    def _repr_html_(self) -> str:
        return html_table(self.overview())


class SeriesByRun(dict[int, SeriesByName], Tabular):
    """A row for each point: `run_id`, `name`, `step` and `value`."""

    def to_rows(self) -> list[Row]:
        return [{"run_id": run_id} | row for run_id, series in self.items() for row in series.to_rows()]

    def _repr_html_(self) -> str:
        return html_table(
            [{"run_id": run_id} | row for run_id, each in self.items() for row in each.overview()]
        )
