"""Finding the column that names individuals, such as patients, who each have several rows.

New rows will be of new individuals, whereas they will be of the known cities or products. The cells
alone seldom show which a column is, so its name counts first.

Axes: N rows, S sampled rows, C columns.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from haiku_models.data import hashing
from haiku_models.data.tables import content, rounding
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.kinds import Kind

# As a column's name, these nouns surely mean an individual, likely do, or do only as in "run_id".
_SURE = """
    patient subject participant respondent volunteer proband donor individual speaker animal mouse
    rat paciente sujeto sujet teilnehmer mrn patno ptid subjid usubjid hhid
"""
_LIKELY = """
    person user customer client member account household family student pupil child employee worker
    author writer player athlete driver borrower policyholder cow dog bird pid uid kunde cliente
"""
_WITH_SUFFIX = """
    pat pt subj sub cust case visit encounter session trial run batch sample specimen device machine
    engine sensor vehicle unit cell policy loan order
"""
_ID_SUFFIX = "id|uuid|guid|identifier|hash"
_SUFFIX = f"{_ID_SUFFIX}|no|nr|nbr|num|number|code|key|name|ref|idx|index|serial"
_CATEGORIES = """
    category cat class label type kind group status level grade code species breed genre language
    country state province region county district city town zip zipcode postcode postal area zone
    neighborhood neighbourhood location store shop branch market department dept division channel
    station airport product item sku brand make model vendor supplier
    year quarter month week day hour age
"""
_FEWEST_SURE = 5  # distinct values, in a column whose name leaves no doubt
_FEWEST_OTHERS = 20
_MOST_COLUMNS = 200
_MOST_ROWS = 20_000
_FEWEST_PAIRS = 50


def words(name: str) -> list[str]:
    """Splits "PatientID" or "patient_id" into ["patient", "id"]."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def names_a_category(name: str) -> bool:
    """Whether a column is called like "city" or "store_id"."""
    return _is_called(name, _CATEGORIES, f"(?:{_SUFFIX})?", may_be_qualified=True)


def named_as_individuals(
    columns: Columns, names: Sequence[str], targets: Collection[str]
) -> list[str]:
    """Picks the columns that are called like "patient", or whose cells are like "patient 12"."""
    nouns = _SURE + _LIKELY
    fewest = {}
    for name in names:
        is_text = columns.table.frame[name].dtype.kind not in "iufM"
        cell = columns.table.text(name).max() if is_text else ""
        is_numbered = re.fullmatch(r"\D+[0-9]+", cell) is not None
        if _is_called(name, "subject") and is_text and not re.search("[0-9]", cell):
            continue  # as at school, or of a letter
        if (
            _is_called(name, _SURE, f"(?:{_SUFFIX})?")
            or _is_called(name, nouns, _ID_SUFFIX, may_be_qualified=True)
            or (is_numbered and _is_called(cell, nouns))
        ):
            fewest[name] = _FEWEST_SURE
        elif _is_called(name, nouns) or _is_called(name, nouns, _SUFFIX, may_be_qualified=True):
            fewest[name] = _FEWEST_OTHERS
    return _repeating(columns, fewest, targets)


def named_as_ids(columns: Columns, names: Sequence[str], targets: Collection[str]) -> list[str]:
    """Picks the columns that are called like "engine_id", and any other id with small groups."""
    fewest = {}
    for name in names:
        if _is_called(name, _WITH_SUFFIX, _ID_SUFFIX, may_be_qualified=True):
            fewest[name] = _FEWEST_OTHERS
        elif re.fullmatch(_ID_SUFFIX, "".join(words(name)[-1:])) and not names_a_category(name):
            fewest[name] = max(_FEWEST_OTHERS, round(1.5 * len(columns.table) ** 0.5))
    return _repeating(columns, fewest, targets)


def serial_numbers(
    columns: Columns, names: Sequence[str], kinds: Mapping[str, Kind], targets: Collection[str]
) -> list[str]:
    """Picks the serial numbers that fix two other columns, as a patient's fixes age and sex.

    One of the two must be a number that jumps about from one serial number to the next. Otherwise
    the column is a quantity, from which the two were computed.
    """
    numbers = {name: columns.numbers(name).values for name in kinds if kinds[name] == "number"}
    may_be_serial = [
        name
        for name in names
        if kinds.get(name) == "text" or (name in numbers and rounding.are_whole(numbers[name]))
    ]
    if not may_be_serial or len(kinds) > _MOST_COLUMNS:
        return []
    hashes = hashing.of_rows(content.cells(columns, kinds), len(columns.table))
    rows = np.unique(hashes, return_index=True)[1][:_MOST_ROWS]  # distinct, and in no order
    sample = np.column_stack([cells[rows] for cells in content.cells(columns, kinds)])  # [S, C]
    varies = (sample[1:] != sample[:-1]).mean(axis=0) > 0.1 if len(rows) > 1 else False
    inputs = list(kinds)

    def fixes_other_columns(name: str) -> bool:
        serials = sample[:, inputs.index(name)]
        order = np.argsort(numbers[name][rows] if name in numbers else serials, kind="stable")
        is_pair = serials[order[1:]] == serials[order[:-1]]
        first, second = order[:-1][is_pair], order[1:][is_pair]
        if len(first) < _FEWEST_PAIRS:
            return False
        is_fixed = varies & (sample[first] == sample[second]).all(axis=0)
        fixed = [other for other in np.array(inputs)[is_fixed].tolist() if other != name]
        one_each = rows[order[np.append(True, ~is_pair)]]
        jumps = (_jumps_about(numbers[other][one_each]) for other in fixed if other in numbers)
        return len(fixed) >= 2 and any(jumps)

    found = filter(fixes_other_columns, itertools.filterfalse(names_a_category, may_be_serial))
    numbered = [name for name in found if _are_numbered(content.labels(columns, name))]
    return _repeating(columns, dict.fromkeys(numbered, _FEWEST_OTHERS), targets)


def _is_called(name: str, nouns: str, suffix: str = "", *, may_be_qualified: bool = False) -> bool:
    """Whether a name is one of the `nouns` with a `suffix`, which is a regular expression."""
    pattern = f"{'(?:.* )?' * may_be_qualified}(?:{'|'.join(nouns.split())}) ?(?:{suffix})"
    return re.fullmatch(pattern, re.sub("^id (.*)", r"\1 id", " ".join(words(name)))) is not None


def _repeating(columns: Columns, fewest: Mapping[str, int], targets: Collection[str]) -> list[str]:
    """Keeps the columns that have their `fewest` values and repeat, the largest groups first."""
    sizes = {}
    for name, least in fewest.items():
        labels = content.labels(columns, name)
        known = labels[labels != ""]
        count = len(pd.unique(known))
        has_fractions = pd.Series(pd.unique(known)).str.fullmatch(r"-?[0-9]*[.,][0-9]+").any()
        is_quantity = has_fractions and len(words(name)) == 1
        repeats = least <= count < len(known) and 2 * len(known) > len(labels) and not is_quantity
        if repeats and not any(_is_the_class(columns, labels, target) for target in targets):
            sizes[name] = count
    return sorted(sizes, key=lambda name: (sizes[name], name))


def _are_numbered(labels: np.ndarray) -> bool:
    return bool(pd.Series(pd.unique(labels)).str.contains("[0-9]").mean() > 0.9)


def _is_the_class(columns: Columns, labels: np.ndarray, target: str) -> bool:
    """Whether the task is to tell the individuals apart, as in recognising speakers."""
    if columns.holds_numbers(target) and not rounding.are_whole(columns.numbers(target).values):
        return False
    pairs = pd.DataFrame({"label": labels, "class": columns.text(target)}).drop_duplicates()
    return bool((pairs.nunique() == len(pairs)).all())


def _jumps_about(values: np.ndarray) -> bool:
    """Whether neighbours among [N] values are about as unlike as any two."""
    values = values[~np.isnan(values)]
    return len(np.unique(values)) > 7 and np.mean(np.diff(values) ** 2) > values.var()
