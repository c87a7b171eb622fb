"""ENVI spectral libraries, and the CSV of classes that EnMAP-Box and VIPER Tools put beside one."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from ...core.errors import GeohsiError, format_list
from ..files import File
from ..raster import decode_values
from .csv_table import Row, is_as_wide_as_rows, read_csv_cells
from .envi import Header, read_stored_values
from .spectra_csv import NAME_HEADING, SpectraTable


def read_envi_library(file: File, header: Header) -> SpectraTable:
    """Return the spectra in a data file, which stores them as the rows of an image of one band."""
    if header.get_integer("bands") > 1:
        raise GeohsiError(
            f"{file} is an image of {header.get_integer('bands')} bands, not a spectral library."
        )
    stored = read_stored_values(file, header)[0]
    spectrum_count, band_count = stored.shape
    fields = header.get_raster_fields()
    names = header.get_strings("spectra names")
    if not names:
        names = [f"spectrum {number}" for number in range(1, spectrum_count + 1)]
    if len(names) != spectrum_count:
        raise GeohsiError(
            f"{header.file} lists {len(names)} spectra names for {spectrum_count} spectra. A name "
            "cannot contain a comma."
        )
    for key in ("wavelength", "good_band", "gain", "offset"):
        size = np.size(fields[key])
        if size not in (1, band_count):
            raise GeohsiError(f"{header.file} has {band_count} bands, but {size} {key} values.")
    values = decode_values(stored, fields["nodata"], fields["gain"], fields["offset"], np.float64)
    attributes = pd.DataFrame({"name": names}, pd.RangeIndex(1, len(names) + 1, name="spectrum"))
    return SpectraTable(
        values, attributes, fields["wavelength"], fields["fwhm"], fields["good_band"]
    )


def join_attributes(table: SpectraTable, text: str, name: str) -> SpectraTable:
    """Return `table` with the columns of the CSV `text`, whose rows are matched by name."""
    keys = _normalize_names(table.attributes["name"])
    known_keys = set(keys)

    def is_header(header: Row, rows: list[Row]) -> bool:
        has_names = any(NAME_HEADING.fullmatch(cell) for cell in header)
        is_above_name = bool(rows) and not known_keys.isdisjoint(_normalize_names(rows[0]))
        return (has_names or is_above_name) and is_as_wide_as_rows(header, rows)

    cells = read_csv_cells(text, name, is_header)
    if cells is None:
        raise GeohsiError(
            f"{name} lies beside the library, but has no header with a column 'spectra names' and "
            "a column of classes."
        )
    cells = cells.drop(columns="", errors="ignore")
    match_counts = [len(known_keys & set(_normalize_names(texts))) for _, texts in cells.items()]
    name_column = cells.columns[np.argmax(match_counts)]
    row_keys = _normalize_names(cells[name_column])
    cells = cells.drop(columns=[name_column, "name"], errors="ignore")
    if row_keys != keys:
        cells = _look_up_rows(cells, row_keys, table.attributes["name"], name)
    return replace(table, attributes=table.attributes.join(cells.set_axis(table.attributes.index)))


def _look_up_rows(
    cells: pd.DataFrame, row_keys: list[str], spectrum_names: pd.Series, name: str
) -> pd.DataFrame:
    """Return the row of each spectrum, from a table in another order or with other rows."""
    keys = pd.Index(_normalize_names(spectrum_names))
    is_missing = ~keys.isin(row_keys)
    if is_missing.any():
        raise GeohsiError(f"{name} has no row for {format_list(spectrum_names[is_missing])}.")
    cells = cells.set_axis(row_keys)
    cells = cells[~cells.reset_index().duplicated().to_numpy() & cells.index.isin(keys)]
    is_ambiguous = keys.isin(cells.index[cells.index.duplicated()])
    if is_ambiguous.any():
        raise GeohsiError(
            f"{name} has different rows for {format_list(spectrum_names[is_ambiguous].unique())}. "
            "Give the spectra unique names, or list them in the library's order."
        )
    return cells.loc[keys]


def _normalize_names(names: Iterable[str]) -> list[str]:
    """Normalise case and punctuation, since writers replace commas, which a header cannot hold."""
    folded = (unicodedata.normalize("NFKC", name).casefold() for name in names)
    return [" ".join(re.findall(r"\w+", name)) for name in folded]
