"""Finds the column that says who or what a row is about, and the one that says when."""

from collections.abc import Sequence

import numpy as np

from normlab.datasets.archive import Scratch
from normlab.datasets.format import Column
from normlab.datasets.labels import TRAIN, Labels
from normlab.datasets.names import some_of, word_set
from normlab.datasets.splits import Ids
from normlab.datasets.tables.leaks import (
    FEWEST_ROWS_TO_JUDGE,
    ID_WORDS,
    INDEX_NAMES,
    NUMBERING_WORDS,
    is_named_as_id,
)
from normlab.datasets.tables.values import Values, stored_values
from normlab.errors import Invalid

INDIVIDUALS = word_set(
    "account animal athlete client customer device donor driver employee household individual machine member "
    "participant patient person player respondent speaker student subj subject user vehicle volunteer"
)
# Numbers in a column of such a name may also be counts, such as years of school.
SITES = word_set("center centre classroom clinic family farm firm herd hospital litter school site")
# An id of one of these is a category.
KINDS = word_set(
    "brand category channel city class color colour country currency department disposition district genre "
    "kind language level region source state status type zone"
)
CALENDAR_WORDS = word_set("date datetime timestamp year")
TIME_WORDS = CALENDAR_WORDS | word_set(
    "day days hour hr month mnth period quarter session time timepoint visit wave week weekday yr"
)
DATE_PARTS = ((["year"], ["yr"]), (["month"], ["mnth"], ["mo"]), (["day"],))
FEWEST_GROUPS = 5
FEWEST_GROUPS_UNNAMED = 10
MANY_GROUPS = 20
FEWEST_MOMENTS = 5
MOST_COLUMNS_COMPARED = 60


def find_times(candidates: Sequence[Values], scratch: Scratch) -> list[Values]:
    """Dates, and whole numbers named as times. Columns of years, months and days make one."""
    whole = [each for each in candidates if each.are_whole]
    times = [each for each in candidates if each.column.time == "date"]
    times += [each for each in whole if CALENDAR_WORDS & set(each.words[-1:])]
    year, month, day = (next((each for each in whole if each.words in names), None) for names in DATE_PARTS)
    if not (month and (year or day)):
        return times
    parts = list(filter(None, [year, month, day]))
    joined = np.sum([part.load() * 1000.0**-power for power, part in enumerate(parts)], axis=0)
    column = Column(name="-".join(part.name for part in parts), type="number")
    return [stored_values(column, joined, scratch), *(each for each in times if each is not year)]


def ordering_time(times: Sequence[Values], labels: Labels) -> Values | None:
    """The one by which the file is sorted, in either direction, apart from a few rows."""
    for values in sorted(times, key=lambda values: -values.distinct):
        moments = values.load()[labels.split == TRAIN]
        moments = moments[~np.isnan(moments)]
        if len(np.unique(moments)) >= FEWEST_MOMENTS and len(moments) >= FEWEST_ROWS_TO_JUDGE:
            ranks = np.searchsorted(np.sort(moments), moments)
            rising = np.sort(ranks)
            if max(np.corrcoef(ranks, order)[0, 1] for order in (rising, rising[::-1])) > 0.98:
                return values
    return None


def named_group(candidates: Sequence[Values]) -> Values | None:
    """The column that is named as individuals are, and repeats. Of nested ones, the wider."""
    repeating = [values for values in candidates if _repeats(values) and values.words not in INDEX_NAMES]
    found = [values for values in repeating if _names_individuals(values)] or [
        values
        for values in repeating
        if is_named_as_id(values)
        and not (KINDS | TIME_WORDS) & set(values.words)
        and values.distinct >= (FEWEST_GROUPS if len(values.words) == 1 else MANY_GROUPS)
    ]
    if not found:
        return None
    widest, *others = sorted(found, key=lambda values: values.distinct)
    # An id that hardly repeats, such as an order's, ties only copies together, and those are found anyway.
    others = [each for each in others if each.distinct < 0.8 * each.filled]
    if crossing := [each.name for each in others if not _is_constant_within(each.ids(), widest)]:
        raise _question([widest.name, *crossing])
    return widest


def unnamed_group(candidates: Sequence[Values], labels: Labels) -> Values | None:
    """One that is followed over time, or that tells the label although it has many values."""
    compared = candidates[:MOST_COLUMNS_COMPARED]
    times = [each for each in compared if each.column.time or TIME_WORDS & set(each.words)]
    possible = [
        values
        for values in compared
        if values not in times
        and FEWEST_GROUPS_UNNAMED <= values.distinct <= values.filled / 2
        and (values.is_text or (values.is_numbering and _is_in_blocks(values)) or _is_site(values))
    ]
    for values in sorted(possible, key=lambda values: -values.distinct):
        if any(_is_panel(values, time) for time in times) or _tells_the_label(values, labels):
            return values
    if site := next(filter(_is_site, possible), None):
        return site
    for values in possible:
        measured = [each for each in compared if each is not values and not each.is_text]
        measured = [each for each in measured if 2 * each.distinct >= values.distinct >= MANY_GROUPS]
        if len(measured) >= 3 and sum(_is_constant_within(values.ids(), each) for each in measured) >= 3:
            raise _question([values.name])
    return None


def _question(names: list[str]) -> Invalid:
    return Invalid.at(
        "group",
        f"Several rows are about the same {' and the same '.join(some_of([name]) for name in names[:4])}. "
        "If the model is to predict for new ones, set `group` to that column. "
        "If it is for these same ones, set `split` to random.",
    )


def _repeats(values: Values) -> bool:
    return (values.is_text or values.are_whole) and FEWEST_GROUPS <= values.distinct < values.filled


def _names_individuals(values: Values) -> bool:
    """As in patient, patientid and patient_nbr, but not in patient_age."""
    match values.words:
        case [word] if word in INDIVIDUALS:
            return values.distinct >= FEWEST_GROUPS_UNNAMED or values.are_whole
        case [word]:
            return word.endswith("id") and word[:-2] in INDIVIDUALS
        case [*_, word, last] if word in INDIVIDUALS:
            return last in ID_WORDS | NUMBERING_WORDS | {"code", "name"}
        case ["id", word]:
            return word in INDIVIDUALS
    return False


def _is_site(values: Values) -> bool:
    """One of many schools or clinics, from which the rows were collected in turn."""
    is_named = len(values.words) == 1 and values.words[0] in SITES
    return is_named and values.are_whole and values.distinct >= MANY_GROUPS and _is_in_blocks(values)


def _is_in_blocks(values: Values) -> bool:
    return bool(np.count_nonzero(np.diff(values.ids())) < values.distinct)


def _is_panel(values: Values, time: Values) -> bool:
    """Each has one row for each of its times, and the others have most of those times too."""
    ids, moments = values.ids(), time.ids()
    pairs = len(np.unique(ids * (moments.max() + 1) + moments))
    return pairs >= 0.98 * len(ids) and 2 * len(ids) >= values.distinct * time.distinct


def _tells_the_label(values: Values, labels: Labels) -> bool:
    """As a patient's name does for several recordings of the patient."""
    ids = values.ids()
    _, first = np.unique(ids, return_index=True)
    shares = np.unique(labels.y, return_counts=True)[1] / len(ids)
    differing_by_chance = (len(ids) - len(first)) * (1 - float(shares @ shares))
    has_many = values.distinct >= MANY_GROUPS and (not labels.classes or values.distinct > 2 * len(shares))
    return has_many and differing_by_chance >= 10 and bool((labels.y[first][ids] == labels.y).all())


def _is_constant_within(groups: Ids, values: Values) -> bool:
    x = values.load()
    return np.array_equal(x[np.unique(groups, return_index=True)[1]][groups], x, equal_nan=True)
