"""Decides which columns of a table a model takes and how its rows are split, and says so in words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.copies import equal_rows
from normlab.datasets.format import SPLITS, Column
from normlab.datasets.labels import TRAIN
from normlab.datasets.names import some_of, word_set
from normlab.datasets.options import DatasetOptions
from normlab.datasets.splits import Splits, split_samples
from normlab.datasets.tables import grouping, leaks
from normlab.datasets.tables.categories import OTHER, fewest_rows, fit_categories
from normlab.datasets.tables.columns import category_column
from normlab.datasets.tables.dates import cycles_in
from normlab.datasets.tables.label_column import Labelled
from normlab.datasets.tables.selection import find_column, find_columns
from normlab.datasets.tables.split_column import splits_by_cell
from normlab.datasets.tables.values import Values, read_values
from normlab.errors import Invalid

CODE_WORDS = leaks.ID_WORDS | word_set("code postcode zip zipcode")
BRING_BACK = "To use a column anyway, add it to `keep`."


@dataclass(frozen=True)
class Inputs:
    columns: list[Column]
    splits: Splits
    decisions: list[str]
    warnings: list[str]


def choose_inputs(
    labelled: Labelled,
    label: str,
    features: Sequence[Column],
    ignored: Sequence[Column],
    options: DatasetOptions,
) -> Inputs:
    chooser = _Chooser(labelled, label, features, ignored, options)
    chooser.follow_split_column()
    group, time = chooser.find_group_or_time()
    chooser.leave_out_leaks(time)
    splits = chooser.split(group, time)
    if not (columns := chooser.fit(splits)):
        raise Invalid.at(
            "file", " ".join([f"No column is left to predict {label!r} from.", *chooser.decisions])
        )
    return Inputs(columns, splits, chooser.decisions, chooser.warnings)


class _Chooser:
    def __init__(
        self,
        labelled: Labelled,
        label: str,
        features: Sequence[Column],
        ignored: Sequence[Column],
        options: DatasetOptions,
    ) -> None:
        self._table, self._labels, self._reading = labelled.table, labelled.labels, labelled.reading
        self._label, self._options = label, options
        self._kept = {*find_columns(self._reading.names, options.keep, "keep"), *self._reading.verbatim}
        self._inputs = [read_values(self._table, column, self._reading) for column in features]
        self._all = [*self._inputs, *(read_values(self._table, column, self._reading) for column in ignored)]
        self.decisions: list[str] = []
        self.warnings: list[str] = []

    def follow_split_column(self) -> None:
        """A column that says train or test gives the splits, unless the options or the files do."""
        options = self._options
        for values in self._inputs:
            if values.name in self._kept or (given := self._splits_in(values)) is None:
                continue
            if options.split or options.group or options.time or (self._labels.split != TRAIN).any():
                self._leave_out([values], f"the values name splits. {BRING_BACK}")
                return
            self._labels = replace(self._labels, split=given)
            self._leave_out([values], "it gives each row's split. `split` can also be random, group or time.")
            return

    def _splits_in(self, values: Values) -> NDArray[np.int8] | None:
        if not values.is_text or not 2 <= values.distinct <= len(SPLITS):
            return None
        splits = splits_by_cell(self._table.cells(values.name))
        if "train" not in splits.values():
            return None
        return np.array([SPLITS.index(splits[cell]) for cell in self._table.cells(values.name)], np.int8)

    def find_group_or_time(self) -> tuple[Values | None, Values | None]:
        options = self._options
        group, time = self._named_by("group", options.group), self._named_by("time", options.time)
        split = options.split or ("group" if group else "time" if time else None)
        if (group and split != "group") or (time and split != "time"):
            raise Invalid.at("split", "Rows are split in one way. Give `group`, `time` or `split` alone.")
        if time and time.is_text:
            raise Invalid.at("time", f"{time.name!r} holds text. `time` takes a column of dates or numbers.")
        free = [each for each in self._all if each.name not in self._kept]
        if split in (None, "group"):
            group = group or grouping.named_group(free)
        if split in (None, "time") and not group:
            time = time or grouping.ordering_time(self._times(), self._labels)
        if split in (None, "group") and not (group or time):
            group = grouping.unnamed_group(free, self._labels)
        if split == "time" and not time:
            time = self._only_date()
        if split == "group" and not group:
            raise Invalid.at(
                "group", "Set `group` to the column whose rows stay together, such as a patient's id."
            )
        return group, time

    def _named_by(self, option: str, wanted: str | None) -> Values | None:
        if not wanted:
            return None
        name = self._reading.names[find_column(self._reading.names, wanted, option)]
        if found := next((each for each in self._all if each.name == name), None):
            return found
        raise Invalid.at(option, f"`{option}` needs a column with a name of its own, other than the label.")

    def _times(self) -> list[Values]:
        return grouping.find_times(self._all, self._table.scratch)

    def _only_date(self) -> Values:
        match self._times():
            case [only]:
                return only
            case found:
                among = f", such as {some_of([each.name for each in found])}" if found else ""
                raise Invalid.at("time", f"Set `time` to the column that says when each row is from{among}.")

    def leave_out_leaks(self, time: Values | None) -> None:
        rows = len(self._labels.y)
        reads_the_answer = f"and a model would only read the answer. {BRING_BACK}"
        self._leave_out(
            [each for each in self._inputs if (each.distinct, each.filled) in ((0, 0), (1, rows))],
            "every row has the same value.",
        )
        self._leave_out(
            [each for each in self._inputs if each is not time and leaks.is_identifier(each)],
            f"the values only identify rows, as names and row numbers do. {BRING_BACK}",
        )
        self._leave_out(
            [each for each in self._inputs if leaks.copies_label(each, self._labels)],
            f"the values copy {self._label!r}, {reads_the_answer}",
        )
        self._leave_out(
            [each for each in self._inputs if leaks.bins_label(each, self._labels)],
            f"the values are bands of {self._label!r}, {reads_the_answer}",
        )
        self._leave_out(
            leaks.parts_of_label(self._inputs, self._labels),
            f"the values add up to {self._label!r}, {reads_the_answer}",
        )
        self.warnings += [
            f"A threshold on {each.name!r} alone gives every label. "
            f"If {self._label!r} was worked out from it, add it to `ignore`."
            for each in self._inputs
            if each.name not in self._kept and leaks.is_cut_into_label(each, self._labels)
        ]

    def _leave_out(self, found: Sequence[Values], reason: str) -> None:
        if names := [each.name for each in found if each.name not in self._kept]:
            self._inputs = [each for each in self._inputs if each.name not in names]
            self._say_left_out(names, reason)

    def _say_left_out(self, names: Sequence[str], reason: str) -> None:
        self.decisions.append(f"{some_of(names)} {'is' if len(names) == 1 else 'are'} left out: {reason}")

    def split(self, group: Values | None, time: Values | None) -> Splits:
        self._inputs = [each for each in self._inputs if each is not group]
        copies = equal_rows(len(self._labels.y), lambda: (each.load() for each in self._inputs))
        groups, times = group.ids() if group else None, time.load() if time else None
        splits = split_samples(self._labels, self._options.seed, copies, groups, times)
        if group:
            self._say_grouped(group)
        if time and splits.by == "time":
            self.decisions.insert(
                0,
                f"The rows are split by {time.name!r}, with the latest held out, so scores are for the "
                "future. `split` can also be random or group.",
            )
        return splits

    def _say_grouped(self, group: Values) -> None:
        ids, given = group.ids(), self._labels.split
        shared = len(np.intersect1d(ids[given == TRAIN], ids[given != TRAIN]))
        apart = f" Each of its {group.distinct:,} values is in one split, so scores are for new ones."
        self.decisions.insert(
            0,
            f"{group.name!r} says which rows belong together, and is no input.{'' if shared else apart} "
            "`group` names another column, and `split` can be random or time.",
        )
        if shared:
            self.warnings.append(
                f"The splits that the upload gives share {shared:,} values of {group.name!r}, so scores are "
                "not for new ones. To get those, upload the rows as one table."
            )

    def fit(self, splits: Splits) -> list[Column]:
        """Fitted on train. A column in which too few rows have a value would only store those values."""
        in_train = splits.of_sample == TRAIN
        fewest = fewest_rows(int(in_train.sum()))
        columns, sparse, codes, pooled = list[Column](), list[Values](), list[str](), list[str]()
        for values in self._inputs:
            if values.are_whole and CODE_WORDS & set(values.words[-1:]) and values.name not in self._kept:
                values = read_values(self._table, category_column(values.name), self._reading)
                codes.append(values.name)
            missing = np.isnan(values.load())
            column = values.column
            if values.is_text:
                found = fit_categories(self._table, values, in_train, splits.groups)
                column = found.column
                if found.merged:
                    self.decisions.append(
                        f"In {values.name!r}, spellings such as {some_of(found.merged, 3)} are one category. "
                        "To keep them apart, add the column to `categorical`."
                    )
            else:
                column = column.model_copy(update={"flags_missing": int(missing[in_train].sum()) >= fewest})
            if column.time == "date":
                column = column.model_copy(update={"cycles": cycles_in(values.load()[in_train])})
            is_too_rare = column.categories == [OTHER] or (~missing[in_train]).sum() < fewest
            if column.categories == [] or (is_too_rare and values.name not in self._kept):
                sparse.append(values)
                continue
            pooled += [values.name] * column.has_other
            columns.append(column.model_copy(update={"missing": int(missing.sum())}))
        if sparse:
            reason = f"too few rows of train share a value. {BRING_BACK}"
            self._say_left_out([each.name for each in sparse], reason)
        if codes := [column.name for column in columns if column.name in codes]:
            self.decisions.append(
                f"The numbers in {some_of(codes)} are codes, so each is a category. "
                "To use them as amounts, add the column to `keep`."
            )
        if pooled:
            self.decisions.append(
                f"In {some_of(pooled)}, the values that fewer than {fewest} rows of train have share the "
                f"category {OTHER}, so that no model stores them."
            )
        return columns
