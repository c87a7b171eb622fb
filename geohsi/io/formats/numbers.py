"""Parsing of numbers that were written as text, with a decimal point or a decimal comma."""

import re
import unicodedata

import numpy as np
import pandas as pd

from ...core.errors import Argument, GeohsiError, get_option

MISSING_VALUE_MARKERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "-")

# For each decimal mark, a pattern for the characters that may separate thousands.
_THOUSANDS_SEPARATORS = {".": "[, '\u2019]", ",": "[. '\u2019]"}


def find_missing_cells(cells: pd.Series) -> pd.Series:
    """Return whether each cell is null, empty or one of `MISSING_VALUE_MARKERS`."""
    return cells.isna() | cells.isin(["", *MISSING_VALUE_MARKERS])


def parse_numbers(
    cells: pd.Series,
    name: str,
    *,
    decimal: str | None = None,
    default_decimal: str | None = None,
    allow_thousands: bool = True,
) -> pd.Series:
    """Parse a column of text with the one decimal mark that fits all of its cells.

    Parameters
    ----------
    cells
        The text. Error messages quote the column's name, and the name and labels of its index.
        The cells of several columns have an index with the levels (row, column).
    name
        What error messages call the table, such as its path.
    decimal
        The decimal mark, ``"."`` or ``","``, if the user gave it.
    default_decimal
        The mark to use if both fit and give different numbers, as for ``1.234``. Without it, that
        is an error.
    allow_thousands
        Accept separators between groups of three digits.

    Returns
    -------
    pandas.Series
        float64, with the index of `cells` and NaN for missing cells.
    """
    is_present = ~find_missing_cells(cells).to_numpy()
    text = _normalize_text(cells[is_present])
    marks = list(_THOUSANDS_SEPARATORS)
    if decimal is not None:
        get_option("decimal", decimal, _THOUSANDS_SEPARATORS)
        marks = [decimal]
    matches = {mark: _match_numbers(text, mark, allow_thousands) for mark in marks}
    candidates = {mark: _convert_to_float(text, mark) for mark in marks if matches[mark].all()}

    if not candidates:
        best_matches = max(matches.values(), key=np.count_nonzero)
        raise GeohsiError(f"{_describe_cell(text[~best_matches], name)} is not a number.")
    if default_decimal in candidates:
        parsed = candidates[default_decimal]
    else:
        parsed, *alternatives = candidates.values()
        if alternatives and (is_ambiguous := parsed != alternatives[0]).any():
            raise GeohsiError(
                f"{_describe_cell(text[is_ambiguous], name)} is ambiguous: its separator may mark "
                "decimals or thousands. Pass ",
                Argument("decimal", "."),
                " or ",
                Argument("decimal", ","),
                ".",
            )
    numbers = np.full(len(cells), np.nan)
    numbers[is_present] = parsed
    return pd.Series(numbers, cells.index, name=cells.name)


def infer_decimal_mark(cells: pd.Series, *, allow_thousands: bool = True) -> str | None:
    """Return the only decimal mark that fits all `cells`, or None if both or neither do."""
    text = _normalize_text(cells[~find_missing_cells(cells)])
    marks = [
        mark for mark in _THOUSANDS_SEPARATORS if _match_numbers(text, mark, allow_thousands).all()
    ]
    return marks[0] if len(marks) == 1 else None


def is_number(cell: str) -> bool:
    """Return whether one cell is a number with either decimal mark."""
    text = unicodedata.normalize("NFKC", cell).strip()
    return any(re.fullmatch(_build_pattern(mark, True), text) for mark in _THOUSANDS_SEPARATORS)


def _normalize_text(cells: pd.Series) -> pd.Series:
    """Replace typographic digits, spaces and minus signs, and remove a trailing degree sign."""
    text = cells.astype(str).str.normalize("NFKC").str.replace("\u2212", "-")
    return text.str.removesuffix("°").str.strip()


def _match_numbers(text: pd.Series, decimal: str, allow_thousands: bool) -> np.ndarray:
    """Return whether each cell is a number with that decimal mark."""
    return text.str.fullmatch(_build_pattern(decimal, allow_thousands)).to_numpy(bool)


def _build_pattern(decimal: str, allow_thousands: bool) -> str:
    """Return a regular expression for a number.

    The `thousands=` option of pandas would accept a separator anywhere, and read 1,5 as 15.
    """
    integer = "[0-9]+"
    if allow_thousands:
        integer += f"|[1-9][0-9]{{0,2}}(?:{_THOUSANDS_SEPARATORS[decimal]}[0-9]{{3}})+"
    mantissa = f"(?:{integer})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    return f"[-+]?(?:{mantissa})(?:[eE][-+]?[0-9]{{1,3}})?"


def _convert_to_float(text: pd.Series, decimal: str) -> np.ndarray:
    """Convert cells that `_match_numbers` accepts."""
    ungrouped = text.str.replace(_THOUSANDS_SEPARATORS[decimal], "", regex=True)
    return ungrouped.str.replace(decimal, ".").to_numpy(float)


def _describe_cell(cells: pd.Series, name: str) -> str:
    """Return the location and the text of the first cell, for an error message."""
    unit = str(cells.index.names[0] or "row").capitalize()
    row, column = cells.index[0] if cells.index.nlevels > 1 else (cells.index[0], cells.name)
    return f"{unit} {row} of {name}: {cells.iloc[0]!r} in the column {column!r}"
