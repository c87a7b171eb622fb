"""Reading spectra from CSV text, with a column or a row for each spectrum."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile, takewhile
from typing import Self

import numpy as np
import pandas as pd

from ...core.errors import GeohsiError
from .csv_table import Row, is_as_wide_as_rows, read_csv_cells
from .numbers import (
    MISSING_VALUE_MARKERS,
    find_missing_cells,
    infer_decimal_mark,
    is_number,
    parse_numbers,
)
from .summary_rows import find_summary_rows, has_summary_label
from .units import convert_to_nanometres, convert_widths

# Headings of the attributes that name a spectrum, and of those that give its class, best first.
NAME_HEADING = re.compile(
    r"((spectr\w*?|sample|file|scan|target)[ _.-]?)?(names?|id)|spectrum|spectra|sample", re.I
)
CLASS_HEADINGS = (
    re.compile(r"(class|label|classe|clase|klasse)([ _.-]?names?)?", re.I),
    re.compile(r".*(class|label|klasse|categor|material|cover|species|level[ _]?\d).*", re.I),
    re.compile(r"type|group", re.I),
)

_UNIT = r"nm|nanomet\w+|[uµμ]m|micromet\w+|microns?|1/cm|cm[ ^]?(?:-1|⁻¹)"
_UNIT_IN_HEADING = re.compile(rf"(?<![a-z])(?:{_UNIT}|wave ?numbers?)(?![a-z])", re.I)
_WAVELENGTH_HEADING = re.compile(
    r"\W*((band|cent(er|re|ral))[ _.]?)?"
    r"(wave[ _]?(length|number)s?|wave|wa?vl|wl|lambda|λ|wellenl\w+|longueur d.onde)"
    rf"[\W_]*(in )?({_UNIT})?\W*|\W*({_UNIT})\W*",
    re.I,
)
_WIDTH_HEADING = re.compile(rf"(fwhm|band[ _]?widths?)[\W_]*({_UNIT})?\W*", re.I)
_GOOD_BAND_HEADING = re.compile(r"bbl|good[ _]?bands?", re.I)
_BAND_NUMBER_HEADING = re.compile(
    r"(bands?|channel|pixel)[ _.]?(no\.?|number|#)?|index|id|#|unnamed: 0", re.I
)
# A column of one band, such as "450", "450 nm", "X450" (from R) or "band 7 (450 nm)".
_BAND_HEADING = re.compile(
    r"(?:band ?\d+ ?\(|(?:[xrb]|band|wl|wvl|wave|wavelength|nm|ref[a-z]*)[ _.]?)?"
    rf"(?P<number>\d[\d.,' \u00a0\u202f]*?(?:e[-+]?\d+)?)[ _]?\(?(?P<unit>{_UNIT})?\)?",
    re.I,
)
_GARBLED_HEADING = re.compile(r"|#.+|-?inf|.*\d{3}.*", re.I)  # blank, an error, or with a number
_PLAUSIBLE_RANGE_NM = (150, 250_000)


@dataclass(frozen=True)
class SpectraTable:
    """The contents of a spectral library's file.

    Attributes
    ----------
    values
        float64 ``(spectrum, band)``.
    attributes
        Text about each spectrum, such as its name and its class, with ``""`` for an empty cell.
    wavelength, fwhm, good_band
        Each band's centre and width in nanometres, and whether it is usable, if they are known.
    """

    values: np.ndarray
    attributes: pd.DataFrame
    wavelength: np.ndarray | None = None
    fwhm: np.ndarray | None = None
    good_band: np.ndarray | None = None

    def select_spectra(self, is_selected: np.ndarray) -> Self:
        """Return the table with only the spectra where `is_selected` is true."""
        attributes = self.attributes[is_selected]
        return replace(self, values=self.values[is_selected], attributes=attributes)


def read_spectra_csv(
    text: str, name: str, *, column: str | None = None, decimal: str | None = None
) -> SpectraTable:
    """Parse CSV text that has a column of wavelengths, or wavelengths as its headings.

    Parameters
    ----------
    text, name
        As for `read_csv_cells`.
    column, decimal
        As for `open_library`.
    """
    cells = read_csv_cells(text, name, partial(_is_header, column=column), allow_duplicates=True)
    if cells is None:
        first_line = text.partition("\n")[0][:80]
        raise GeohsiError(
            f"{name} has no header of spectra. Expected a column 'wavelength' and a column for "
            "each spectrum, or a column of names and a column for each wavelength. The file starts "
            f"with {first_line!r}."
        )
    if cells.empty:
        raise GeohsiError(f"{name} holds no spectra.")
    parser = _NumberParser(name, decimal, cells.attrs["decimal"])
    axis = _find_band_axis(list(cells.columns), cells.to_numpy().tolist(), column)
    if axis is None:
        table = _read_rows(cells, parser)
    else:
        table = _read_columns(cells, axis, column, parser)

    table = table.select_spectra(~_find_summaries(table, name))
    if table.wavelength is not None and len(set(table.wavelength)) <= len(table.wavelength) / 2:
        raise GeohsiError(
            f"{name} lists its wavelengths several times. Give each spectrum its own column or row."
        )
    return table


@dataclass(frozen=True)
class _NumberParser:
    """Parses blocks of cells with the arguments of `parse_numbers`."""

    name: str
    decimal: str | None
    default_decimal: str | None

    def with_inferred_mark(self, cells: pd.DataFrame) -> Self:
        """Return a parser whose default decimal mark is the only one that fits `cells`, if any."""
        mark = infer_decimal_mark(_stack_cells(cells).str.removesuffix("%"))
        return replace(self, default_decimal=mark or self.default_decimal)

    def parse_cells(self, cells: pd.DataFrame) -> np.ndarray:
        """Return float64 of the same shape. Percentages become fractions."""
        text = _stack_cells(cells)
        numbers = parse_numbers(
            text.str.removesuffix("%"),
            self.name,
            decimal=self.decimal,
            default_decimal=self.default_decimal,
        )
        return numbers.mask(text.str.endswith("%"), numbers / 100).to_numpy().reshape(cells.shape)


def _stack_cells(cells: pd.DataFrame) -> pd.Series:
    """Return the cells row by row. `DataFrame.stack` refuses duplicate column names."""
    index = pd.MultiIndex.from_product([cells.index, cells.columns])
    return pd.Series(cells.to_numpy().ravel(), index, dtype=str)


def _is_header(header: Row, rows: list[Row], column: str | None) -> bool:
    """Return whether `header` heads a table of either layout."""
    # A row of numbers could be data of either layout.
    is_data = all(is_number(cell) for cell in header if cell) and all(header[:1])
    if is_data or not is_as_wide_as_rows(header, rows):
        return False
    has_band_columns = _is_nearly_monotonic(_list_band_positions(header))
    return has_band_columns or _find_band_axis(header, rows, column) is not None


def _find_band_axis(header: Row, rows: list[Row], column: str | None) -> int | None:
    """Return the index of the column that lists the bands, or None if there is none."""
    named_axes = [index for index, cell in enumerate(header) if _WAVELENGTH_HEADING.fullmatch(cell)]
    axis = named_axes[0] if named_axes else _find_first_column(header, rows)
    rows = [[cell.strip() for cell in row] for row in rows if axis < len(row)]
    if named_axes:
        rows = rows[_count_header_rows(rows, axis, column) :]
    else:
        # Any line of an instrument's preamble would pass for a header with more rows below it.
        rows = list(dropwhile(lambda row: _is_attribute_heading(row[axis], column), rows))
    cells = [row[axis] for row in rows]
    positions, headings = _list_band_positions(cells), _list_band_positions(header)
    if len(positions) <= len(cells) / 2 or any(map(_WAVELENGTH_HEADING.fullmatch, cells)):
        return None

    has_band_columns = _is_nearly_monotonic(headings)
    if _are_band_numbers(positions):  # or else the serial numbers of spectra
        is_named = bool(named_axes or _BAND_NUMBER_HEADING.fullmatch(header[axis]))
        return axis if is_named and not has_band_columns else None
    if named_axes:
        return axis
    if has_band_columns and not _are_band_numbers(headings):
        return None
    return axis if _BAND_HEADING.fullmatch(cells[0]) and _is_nearly_monotonic(positions) else None


def _count_header_rows(rows: list[Row], axis: int, column: str | None) -> int:
    """Return how many of the first `rows` hold attributes or units, and not values."""

    def is_header_row(row: Row) -> bool:
        has_numbers = _has_number(row)
        is_band = has_numbers or bool(_BAND_HEADING.fullmatch(row[axis]))
        return not is_band or _is_attribute_heading(row[axis], column)

    return len(list(takewhile(is_header_row, rows)))


def _find_first_column(header: Row, rows: list[Row]) -> int:
    """Return the index of the first column with any text, since a sheet may start in column B."""
    indexes = (index for row in [header, *rows] for index, cell in enumerate(row) if cell.strip())
    return min(indexes, default=0)


def _is_attribute_heading(cell: str, column: str | None) -> bool:
    """Return whether a cell in the column of wavelengths starts a further row of the header."""
    patterns = (NAME_HEADING, _WAVELENGTH_HEADING, *CLASS_HEADINGS)
    return cell == column or any(pattern.fullmatch(cell) for pattern in patterns)


def _list_band_positions(cells: Row) -> list[float]:
    """Return the numbers of the cells that name bands, with any last separator as decimal mark."""
    texts = [match["number"] for cell in cells if (match := _BAND_HEADING.fullmatch(cell))]
    return [float(re.sub(r"[.,](?=.*[.,])|['\s]", "", text).replace(",", ".")) for text in texts]


def _split_band_heading(heading: str) -> tuple[str, str]:
    """Return the number and the unit of a band's heading. Other text counts as the number."""
    match = _BAND_HEADING.fullmatch(heading)
    return (match["number"], match["unit"] or "") if match else (heading, "")


def _is_nearly_monotonic(numbers: list[float]) -> bool:
    """Return whether there are several `numbers`, mostly in order. Detectors may overlap."""
    steps = np.diff(numbers)
    return max(int((steps > 0).sum()), int((steps < 0).sum())) > len(steps) / 2


def _are_band_numbers(numbers: list[float] | np.ndarray) -> bool:
    """Return whether `numbers` count up from 0 or 1."""
    return numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _read_rows(cells: pd.DataFrame, parser: _NumberParser) -> SpectraTable:
    """Read a table that has a row for each spectrum."""
    is_band = np.array([bool(_BAND_HEADING.fullmatch(heading)) for heading in cells.columns])
    _check_band_headings(cells, is_band, parser.name)
    attributes, values = cells.loc[:, ~is_band], cells.loc[:, is_band]
    if values.empty:
        raise GeohsiError(f"{parser.name} has no column of wavelengths that holds numbers.")
    attributes = attributes.loc[:, (attributes != "").any().to_numpy()]
    if attributes.empty:
        raise GeohsiError(f"{parser.name} has no column with the names or classes of its spectra.")
    parser = parser.with_inferred_mark(values)
    headings = pd.Series(values.columns, pd.RangeIndex(1, values.shape[1] + 1, name="band"))
    centres, units = _parse_band_axis(headings.rename("wavelength"), "", parser)
    return SpectraTable(parser.parse_cells(values), attributes, _to_wavelengths(centres, units))


def _check_band_headings(cells: pd.DataFrame, is_band: np.ndarray, name: str) -> None:
    """Refuse a column of numbers beside the bands whose heading is blank or garbled."""
    is_beside_band = np.convolve(is_band, [1, 1, 1])[1:-1] > 0
    for index in np.flatnonzero(is_beside_band & ~is_band):
        heading = cells.columns[index]
        is_garbled = heading in MISSING_VALUE_MARKERS or _GARBLED_HEADING.fullmatch(heading)
        if index > 0 and is_garbled and _has_number(cells.iloc[:, index]):
            raise GeohsiError(
                f"Column {index + 1} of {name} holds numbers, but its heading {heading!r} is not a "
                "wavelength."
            )


def _read_columns(
    cells: pd.DataFrame, axis: int, column: str | None, parser: _NumberParser
) -> SpectraTable:
    """Read a table that has a column for each spectrum, and its bands in the column `axis`."""
    rows = cells.to_numpy().tolist()
    first_band = _count_header_rows(rows, axis, column)
    header = pd.DataFrame([list(cells.columns), *rows[:first_band]])
    is_remark = np.array([not _has_number(row) for row in rows[first_band:]], bool)
    cells = cells.iloc[first_band:]
    cells = cells[~is_remark & ~has_summary_label(cells.iloc[:, axis])]

    def find_columns(pattern: re.Pattern[str]) -> list[int]:
        return [index for index, cell in enumerate(cells.columns) if pattern.fullmatch(cell)]

    widths, flags = find_columns(_WIDTH_HEADING), find_columns(_GOOD_BAND_HEADING)
    axes = sorted({axis, *find_columns(_WAVELENGTH_HEADING)})
    for other_axis in axes[1:]:  # some programs repeat the wavelengths for each spectrum
        if not cells.iloc[:, other_axis].equals(cells.iloc[:, axis]):
            raise GeohsiError(
                f"{parser.name} has different wavelengths in the columns {axis + 1} and "
                f"{other_axis + 1}. Keep one column of wavelengths for all spectra."
            )
    is_spectrum = np.array([_has_number(texts) for texts in cells.to_numpy().T])
    is_spectrum[[*axes, *widths, *flags, *find_columns(_BAND_NUMBER_HEADING)]] = False
    is_spectrum[:axis] &= (header.iloc[:, :axis] != "").any().to_numpy()  # a data frame's index

    values = cells.loc[:, is_spectrum]
    if values.empty:
        raise GeohsiError(f"{parser.name} holds no spectra.")
    parser = parser.with_inferred_mark(values)
    centres, units = _parse_band_axis(cells.iloc[:, axis], " ".join(header[axis]), parser)
    attributes = header.loc[:, is_spectrum].T.set_axis(_name_header_rows(header[axis]), axis=1)
    attributes.index = pd.Index(attributes.index + 1, name="column")
    table = SpectraTable(parser.parse_cells(values).T, attributes, _to_wavelengths(centres, units))
    if widths:
        fwhm = parser.parse_cells(cells.iloc[:, widths[:1]])[:, 0]
        if unit := _UNIT_IN_HEADING.search(cells.columns[widths[0]]):
            table = replace(table, fwhm=convert_to_nanometres(fwhm, unit[0]))
        else:
            table = replace(table, fwhm=convert_widths(fwhm, centres, units))
    if flags:
        table = replace(table, good_band=parser.parse_cells(cells.iloc[:, flags[:1]])[:, 0] != 0)
    return table


def _has_number(cells: Iterable[str]) -> bool:
    return any(is_number(cell.removesuffix("%")) for cell in cells)


def _name_header_rows(axis_cells: pd.Series) -> list[str]:
    """Return a heading for each row of a header. The row of "wavelength" names the spectra."""
    headings = axis_cells.tolist()
    if not any(NAME_HEADING.fullmatch(heading) for heading in headings):
        is_axis_heading = [bool(_WAVELENGTH_HEADING.fullmatch(heading)) for heading in headings]
        index = int(np.argmax(is_axis_heading))
        if not any(pattern.fullmatch(headings[index]) for pattern in CLASS_HEADINGS):
            headings[index] = "name"
    return headings


def _parse_band_axis(
    cells: pd.Series, heading: str, parser: _NumberParser
) -> tuple[np.ndarray, str]:
    """Return the position of each band, and their unit if `cells` or their `heading` state one."""
    is_missing = find_missing_cells(cells)
    if is_missing.any():
        raise GeohsiError(f"Line {cells.index[is_missing][0]} of {parser.name} has no wavelength.")
    numbers, units = zip(*map(_split_band_heading, cells), strict=True)
    text = pd.DataFrame({cells.name: numbers}, cells.index)
    centres = parser.with_inferred_mark(text).parse_cells(text)[:, 0]
    if len(set(units)) > 1:
        raise GeohsiError(f"{parser.name} gives its wavelengths in several units: {set(units)}.")
    stated_units = _UNIT_IN_HEADING.findall(f"{heading} {units[0]}")
    unit = stated_units[-1] if stated_units else ""

    wavelengths = _to_wavelengths(centres, unit)
    low, high = _PLAUSIBLE_RANGE_NM
    if wavelengths is not None and not low <= wavelengths.min() <= wavelengths.max() <= high:
        raise GeohsiError(
            f"The wavelengths of {parser.name} would run from {wavelengths.min():g} to "
            f"{wavelengths.max():g} nm. Check their unit and their decimal mark."
        )
    return centres, unit


def _to_wavelengths(centres: np.ndarray, unit: str) -> np.ndarray | None:
    """Return nanometres, or None for band numbers."""
    return None if not unit and _are_band_numbers(centres) else convert_to_nanometres(centres, unit)


def _find_summaries(table: SpectraTable, name: str) -> np.ndarray:
    """Return which spectra are a statistic of the others, such as a spreadsheet's "Mean"."""
    is_finite = np.isfinite(table.values)
    # Two bands that the most spectra have stand in for the coordinates of points.
    bands = np.flatnonzero(is_finite.sum(axis=0) == is_finite.sum(axis=0).max(initial=0))
    probes = table.values[:, bands[[len(bands) // 3, -1]]]
    return find_summary_rows(table.attributes, probes, name)
