"""Detection of the summary rows, such as "Mean" or "Total", that spreadsheets add to a table."""

import warnings

import numpy as np
import pandas as pd

from ...core.errors import GeohsiError, GeohsiWarning, format_list
from .numbers import find_missing_cells

_KEYWORDS_BY_STATISTIC = {
    "mean": "mean means average averages avg mittelwert durchschnitt moyenne media média promedio",
    "median": "median médiane mediana",
    "sum": "sum total totals subtotal summe gesamt somme suma soma totale",
    "min": "min minimum",
    "max": "max maximum",
    "std": "sd std stdev stddev stdevp deviation",
    "sem": "se sem",
    "var": "var variance",
    "count": "count",
}
_STATISTICS_BY_KEYWORD = {
    keyword: statistic
    for statistic, keywords in _KEYWORDS_BY_STATISTIC.items()
    for keyword in keywords.split()
}
_KEYWORD_PATTERN = "|".join(_STATISTICS_BY_KEYWORD)
# A keyword in a short label, such as "Site A mean" or "Std. dev. (n = 4)".
_LABEL_PATTERN = rf"(?:\S+ ){{0,2}}({_KEYWORD_PATTERN})(?:[ .:_(].{{0,16}})?"
_MAX_DECIMAL_COUNT = 12
_MIN_IDENTIFIER_COUNT = 3


def has_summary_label(cells: pd.Series) -> np.ndarray:
    """Return whether each cell names a statistic."""
    return cells.astype(str).str.lower().str.fullmatch(_LABEL_PATTERN, na=False).to_numpy(bool)


def find_summary_rows(attributes: pd.DataFrame, points: np.ndarray, name: str) -> np.ndarray:
    """Return whether each row of a table of points summarises other rows.

    A summary row names a statistic, and its coordinates are either missing or that statistic of the
    other rows. So a plot whose condition is "average" is not one.

    Parameters
    ----------
    attributes
        The table. Messages quote the name and labels of its index.
    points : ndarray of shape (row_count, 2)
        The coordinates of each row, or NaN.
    name
        What messages call the table.
    """
    statistics = _find_named_statistics(attributes)
    has_point = np.isfinite(points).all(axis=1)
    if _lacks_only_last_identifier(attributes) and has_point[-1] and statistics[-1] is None:
        statistics[-1] = "mean"  # an AVERAGE formula that was dragged along the row
    has_label = pd.notna(statistics)
    is_summary = has_label & ~has_point
    if not (has_label & has_point).any():
        return is_summary

    coordinates = pd.DataFrame(points).where(pd.Series(has_point & ~has_label), axis=0)
    # A subtotal covers only the rows since the previous summary.
    groups = np.cumsum(~has_label & np.append(False, has_label[:-1]))
    for grouping in (np.zeros_like(groups), groups):
        grouped = coordinates.groupby(grouping)
        has_spread = (grouped.transform("std") > 0).any(axis=1).to_numpy()
        for statistic in set(statistics[has_label]):
            rows = np.flatnonzero((statistics == statistic) & has_spread)
            expected = grouped.transform(statistic).to_numpy()[rows]
            is_summary[rows] |= _equal_after_rounding(points[rows], expected)

    _check_last_row(attributes, has_label, is_summary, name)
    if len(skipped := attributes.index[is_summary & has_point]):
        message = (
            f"{name}: summary rows are skipped ({_get_unit(attributes)} {format_list(skipped)})."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=2)
    return is_summary


def _find_named_statistics(attributes: pd.DataFrame) -> np.ndarray:
    """Return the pandas aggregation that a cell of each row names, or None."""
    statistics = np.full(len(attributes), None, object)
    for _, cells in attributes.items():
        if (
            pd.api.types.is_numeric_dtype(cells)
            or not (has_label := has_summary_label(cells)).any()
        ):
            continue
        labels = cells[has_label].astype(str).str.lower()
        keywords = labels.str.extract(f"^{_LABEL_PATTERN}$", expand=False)
        statistics[has_label] = keywords.map(_STATISTICS_BY_KEYWORD)
    return statistics


def _lacks_only_last_identifier(attributes: pd.DataFrame) -> bool:
    """Return whether the first column is filled in every row but the last."""
    if attributes.empty:
        return False
    is_missing = find_missing_cells(attributes.iloc[:, 0])
    return bool(is_missing.iloc[-1] and is_missing.sum() == 1)


def _equal_after_rounding(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return whether each row of `actual` (n, 2) is `expected` to some number of decimals."""
    is_equal = np.zeros(actual.shape, bool)
    for decimal_count in range(_MAX_DECIMAL_COUNT + 1):
        is_rounded = np.isclose(actual, actual.round(decimal_count), rtol=1e-14, atol=0)
        half_unit = 0.5 * 10.0**-decimal_count
        is_equal |= is_rounded & np.isclose(actual, expected, rtol=1e-14, atol=half_unit)
    return is_equal[:, 0] & is_equal[:, 1]


def _check_last_row(
    attributes: pd.DataFrame, has_label: np.ndarray, is_summary: np.ndarray, name: str
) -> None:
    """Refuse a last row whose identifier names a statistic that its coordinates do not match."""
    identifiers = attributes.iloc[:, 0][~is_summary]
    if len(identifiers) <= _MIN_IDENTIFIER_COUNT or not identifiers.is_unique:
        return
    label = str(identifiers.iloc[-1])
    if label.lower().rstrip(":") in _STATISTICS_BY_KEYWORD and has_label[~is_summary].sum() == 1:
        raise GeohsiError(
            f"{_get_unit(attributes).capitalize()} {identifiers.index[-1]} of {name}: {label!r} "
            "looks like a summary row, but has coordinates of its own. Delete or rename it."
        )


def _get_unit(attributes: pd.DataFrame) -> str:
    """Return what the table's index counts, such as "line"."""
    return str(attributes.index.name or "row")
