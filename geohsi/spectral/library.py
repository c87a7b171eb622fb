"""Opening a spectral library."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..core.atomic import PathLike
from ..core.errors import Argument, GeohsiError, GeohsiWarning, build_argument_error, format_list
from ..core.legend import normalize_class_name
from ..io.features import TEXT_SUFFIXES, FeatureReader
from ..io.files import File
from ..io.formats.detection import find_data_file
from ..io.formats.envi import Header, find_header
from ..io.formats.envi_library import join_attributes, read_envi_library
from ..io.formats.spectra_csv import CLASS_HEADINGS, NAME_HEADING, SpectraTable, read_spectra_csv
from ..io.raster import DEFAULT_NODATA

MAX_FILE_BYTES = 200_000_000


def open_library(
    path: PathLike,
    *,
    column: str | None = None,
    scale: float | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> xr.DataArray:
    """Open a spectral library, for `match_spectra` and `unmix_spectra`.

    Parameters
    ----------
    path
        An ENVI spectral library (``.sli`` or its ``.hdr``), whose classes are read from the CSV of
        the same name if there is one. Or a CSV with a column of wavelengths and a column for each
        spectrum, or with wavelengths as headings and a row for each spectrum. At most 200 MB.
    column
        The attribute that holds the classes. By default it is one with a heading such as
        ``class`` or ``level_1``, or else the only one whose text repeats. Without one, spectra of
        the same name form a class.
    scale
        A factor on the values, such as 0.01 for per cent. It applies after any scale factor that
        an ENVI header declares.
    decimal
        The decimal mark of a CSV, ``"."`` or ``","``, if its numbers leave that ambiguous.
    encoding
        The text encoding of a CSV.

    Returns
    -------
    xarray.DataArray
        float32 ``(spectrum, band)``, with NaN for no data. ``spectrum`` holds the names, and
        ``label`` the class of each. ``band`` counts from 1, and has the coordinates ``wavelength``
        (nm), ``fwhm`` (nm) and ``good_band`` where the file gives them.
    """
    if scale is not None and not 0 < scale < np.inf:
        raise build_argument_error("scale", "a number over 0", scale)
    file = File.from_path(path)
    if file.suffix in TEXT_SUFFIXES:
        text = _read_text(file, encoding)
        table = read_spectra_csv(text, str(file), column=column, decimal=decimal)
    else:
        table = _read_envi_files(file, encoding)
    table = _drop_empty_spectra(table, str(file))

    names = _select_names(table.attributes)
    coords: dict[str, Any] = {
        "spectrum": names.to_numpy(str),
        "label": ("spectrum", _select_labels(table.attributes, names, column, str(file))),
        "band": range(1, table.values.shape[1] + 1),
    }
    if table.wavelength is not None:
        coords["wavelength"] = ("band", table.wavelength, {"units": "nm"})
    if table.fwhm is not None:
        coords["fwhm"] = ("band", table.fwhm, {"units": "nm"})
    if table.good_band is not None:
        coords["good_band"] = ("band", table.good_band)
    values = np.where(_has_value(table.values), table.values * (scale or 1), np.nan)
    return xr.DataArray(values.astype(np.float32), coords, ("spectrum", "band"), "library")


def _read_envi_files(file: File, encoding: str) -> SpectraTable:
    """Read the library that a header or data file belongs to, with the CSV beside it."""
    data_file = find_data_file(file)
    _check_size(data_file)
    header_file = find_header(file) if data_file == file else file
    header = Header.read(header_file) if header_file else None
    if header is None:
        raise GeohsiError(
            f"{file} has no ENVI header beside it. A library is an .sli file with its .hdr, or "
            f"a table in a file that ends in one of {format_list(TEXT_SUFFIXES)}."
        )
    table = read_envi_library(data_file, header)
    for stem in (Path(data_file.name).stem, data_file.name):
        if csv_file := data_file.find_sibling(f"{stem}.csv"):
            return join_attributes(table, _read_text(csv_file, encoding), str(csv_file))
    return table


def _read_text(file: File, encoding: str) -> str:
    _check_size(file)
    return FeatureReader(encoding=encoding).read_text(file.path) or ""


def _check_size(file: File) -> None:
    if file.size > MAX_FILE_BYTES:
        raise GeohsiError(
            f"{file} has {file.size:,} bytes; the limit for a library is {MAX_FILE_BYTES:,}."
        )


def _has_value(values: np.ndarray) -> np.ndarray:
    """Return False for NaN, for -9999 and for the -1.23e34 of the USGS libraries."""
    return np.isfinite(values) & (values > DEFAULT_NODATA)


def _drop_empty_spectra(table: SpectraTable, name: str) -> SpectraTable:
    has_data = (_has_value(table.values) & (table.values != 0)).any(axis=1)
    if not has_data.any():
        raise GeohsiError(f"{name} holds no spectra.")
    if not has_data.all():
        names = format_list(_select_names(table.attributes)[~has_data])
        message = f"{name}: spectra without values are skipped ({names})."
        warnings.warn(GeohsiWarning(message), stacklevel=3)
    return table.select_spectra(has_data)


def _select_names(attributes: pd.DataFrame) -> pd.Series:
    """Return the attribute that names the spectra. Text is preferred to serial numbers."""
    columns = [cells for _, cells in attributes.items()]
    return max(
        columns, key=lambda cells: (_is_text(cells), bool(NAME_HEADING.fullmatch(str(cells.name))))
    )


def _select_labels(
    attributes: pd.DataFrame, names: pd.Series, column: str | None, name: str
) -> list[str]:
    """Return the class of each spectrum, in one spelling for each class."""
    labels = _find_class_column(attributes, names, column, name)
    is_missing = labels == ""
    if is_missing.any():
        unit, first = str(labels.index.name).capitalize(), labels.index[is_missing][0]
        raise GeohsiError(f"{unit} {first} of {name} has no {labels.name or 'name'}.")
    spellings = labels.str.normalize("NFKC")
    keys = spellings.str.removesuffix(".").map(normalize_class_name)
    return spellings.groupby(keys).transform(_choose_spelling).tolist()


def _choose_spelling(spellings: pd.Series) -> str:
    """Return the commonest spelling, or among equals the shortest and then one in lower case."""
    return max(spellings.mode(), key=lambda spelling: (-len(spelling), spelling))


def _find_class_column(
    attributes: pd.DataFrame, names: pd.Series, column: str | None, name: str
) -> pd.Series:
    columns = [cells for _, cells in attributes.items()]
    if column is not None:
        for cells in columns:
            if normalize_class_name(str(cells.name)) == normalize_class_name(column):
                return cells
        expected = f"one of the attributes of {name} ({format_list(attributes.columns, 20)})"
        raise build_argument_error("column", expected, column)

    for pattern in CLASS_HEADINGS:
        for cells in sorted(columns, key=lambda cells: str(cells.name).casefold()):
            if pattern.fullmatch(str(cells.name)) and (cells != "").any():
                return cells
    candidates = [
        cells for cells in columns if _is_text(cells) and 1 < cells.nunique() < len(cells)
    ]
    if len(candidates) > 1:
        headings = format_list(cells.name for cells in candidates)
        raise GeohsiError(
            f"The classes of {name} may be in any of {headings}. Name one with ",
            Argument("column"),
            ".",
        )
    return candidates[0] if candidates else names


def _is_text(cells: pd.Series) -> bool:
    """Return whether any cell starts with a letter, unlike numbers and dates."""
    return any(cell[:1].isalpha() for cell in cells)
