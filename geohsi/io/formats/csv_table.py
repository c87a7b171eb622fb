"""Reading CSV text, as spreadsheets save it, into a table of text or of features."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, product
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pyproj import CRS

from ...core.errors import Argument, GeohsiError, format_list, wrap_read_errors
from .numbers import find_missing_cells, infer_decimal_mark, parse_numbers
from .summary_rows import find_summary_rows, has_summary_label

if TYPE_CHECKING:
    from geopandas import GeoDataFrame, GeoSeries

Row = list[str]
HeaderTest = Callable[[Row, list[Row]], bool]  # takes a row and some of the rows below it

_DELIMITERS = "\t;|,"  # the comma comes last, because it may be a decimal mark
_MAX_HEADER_LINE = 100
_SAMPLE_ROW_COUNT = 20
_SINGLE_WORD_PATTERN = r"[^#\s]*[^#\s:]"  # an identifier, a class or a number; not "Notes:"

# The normalised names of the x and y columns.
_GEOGRAPHIC_NAMES = (
    {"lon", "long", "lng", "longitude", "decimallongitude"},
    {"lat", "latitude", "decimallatitude"},
)
_PROJECTED_NAMES = (
    {"x", "easting", "east", "pointx", "xcoord", "mapx", "utmx", "utme"},
    {"y", "northing", "north", "pointy", "ycoord", "mapy", "utmy", "utmn"},
)
_GEOMETRY_NAME = re.compile(
    r"(the|stas|e?wk[tb]|geo|geojson|geom|geometry|shape|polygon|footprint)+|stastext"
)
_SRID_PREFIX = re.compile(r"^SRID=(\d+);", re.IGNORECASE)
_HEX_WKB = re.compile(r"0[01][0-9A-F]{40,}", re.IGNORECASE)
_WKT = re.compile(
    r"(SRID=\d+;\s*)?((MULTI)?(POINT|LINESTRING|POLYGON)|GEOMETRYCOLLECTION)[\sZM]*\(",
    re.IGNORECASE,
)
# Earth Engine writes a MultiPoint without coordinates for a table that has no geometries.
_GEOJSON = re.compile(r'\{.*"coordinates"\s*:\s*\[(?!\s*\])', re.DOTALL)


def read_csv_cells(
    text: str, name: str, is_header: HeaderTest | None = None, *, allow_duplicates: bool = False
) -> pd.DataFrame | None:
    """Parse CSV text into a table of strings.

    The delimiter may be a comma, a semicolon, a tab or a vertical bar. Title rows above the header,
    empty rows, repeated headers and one-cell remarks are dropped.

    Parameters
    ----------
    text
        The decoded contents of the file.
    name
        What error messages call the file.
    is_header
        A predicate on a row and a sample of the rows below it. The first line that satisfies it,
        under any delimiter, is the header. By default that is the first row with at least two cells
        that is as wide as the rows below it.
    allow_duplicates
        Accept several columns of one name.

    Returns
    -------
    pandas.DataFrame or None
        The stripped cells, with ``""`` for an empty one, indexed by line number; None if no header
        was found. ``attrs["decimal"]`` is the `default_decimal` for `parse_numbers`: ``"."`` if
        commas are delimiters and occur in no number, and otherwise None.
    """
    lines = [f"{line}\n" for line in text.replace("\0", "").split("\n")]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a polygon is one long cell
    with wrap_read_errors(name, csv.Error):
        found = _find_header(lines, is_header or is_as_wide_as_rows)
        if found is None:
            return None
        header_line, delimiter, header = found
        rows = _read_rows(lines[header_line:], header_line, delimiter, header, name)

    named_columns = [column for column in header if column]
    if len(set(named_columns)) < len(named_columns) and not allow_duplicates:
        raise GeohsiError(f"{name} has duplicate column names: {format_list(named_columns, 30)}.")
    index = pd.Index(list(rows), np.int64, name="line")
    cells = pd.DataFrame(list(rows.values()), index, header, dtype=str)
    cells = cells[~_find_remarks(cells)]
    all_cells = pd.Series(cells.to_numpy().ravel(), dtype=str)
    has_commas = all_cells.str.fullmatch(r"[-+\d.]*,[\d.,]+ ?%?").any()
    cells.attrs["decimal"] = "." if delimiter == "," and not has_commas else None
    return cells


def read_csv_features(
    text: str,
    name: str,
    *,
    coordinates: Sequence[str] | str | None,
    decimal: str | None,
    crs: CRS | None,
    keep_coordinates: bool = False,
) -> "GeoDataFrame":
    """Parse CSV text that has a column of geometries, or else two columns of coordinates.

    Parameters
    ----------
    text, name
        As for `read_csv_cells`.
    coordinates, decimal, crs
        As for `open_labels`.
    keep_coordinates
        Keep the x and y columns among the attributes.

    Returns
    -------
    geopandas.GeoDataFrame
        Attributes are text, or null where empty. Summary rows are dropped, and a row without
        coordinates has no geometry. The index and ``attrs`` are as for `read_csv_cells`.
    """
    import geopandas

    if not isinstance(coordinates, str | None) and len(coordinates) != 2:
        raise _make_header_error(text, name, coordinates)
    cells = read_csv_cells(text, name, partial(_has_locations, coordinates=coordinates, crs=crs))
    if cells is None:
        raise _make_header_error(text, name, coordinates)

    default_decimal = cells.attrs["decimal"]
    if column := _select_geometry_column(cells, coordinates, name):
        geometry = _parse_geometries(cells[column], crs, name)
        geometry = geometry[~find_summary_rows(cells, get_point_coordinates(geometry), name)]
        dropped_columns = [column]
    else:
        columns = _find_coordinate_columns(list(cells.columns), coordinates, crs)
        if not columns:
            raise _make_header_error(text, name, coordinates)
        geometry, default_decimal = _parse_points(cells, columns, decimal, crs, name)
        dropped_columns = [] if keep_coordinates else columns

    attributes = cells.drop(columns=[*dropped_columns, "", "geometry"], errors="ignore")
    attributes = attributes.loc[geometry.index]
    features = geopandas.GeoDataFrame(attributes.mask(attributes == ""), geometry=geometry)
    features.attrs["decimal"] = default_decimal
    return features


def get_point_coordinates(geometry: "GeoSeries") -> np.ndarray:
    """Return the centre (n, 2) of each geometry's bounds, or NaN where there is no geometry."""
    bounds = geometry.bounds.to_numpy()
    return (bounds[:, :2] + bounds[:, 2:]) / 2


def _find_header(lines: list[str], is_header: HeaderTest) -> tuple[int, str, Row] | None:
    """Return the header's line number, delimiter and cells.

    `csv.Sniffer` cannot be used: title rows defeat it, and it takes decimal commas for delimiters.
    """
    for (index, line), delimiter in product(enumerate(lines[:_MAX_HEADER_LINE]), _DELIMITERS):
        parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        header = [cell.strip() for cell in next(parse([line]), [])]
        rows_below = filter(any, parse(islice(lines, index + 1, None)))
        if is_header(header, list(islice(rows_below, _SAMPLE_ROW_COUNT))):
            return index + 1, delimiter, header
    return None


def is_as_wide_as_rows(header: Row, rows: list[Row]) -> bool:
    """Return whether `header` has several cells, and as many as the typical one of `rows`."""
    row_width = median(map(_get_row_width, rows)) if rows else 0
    return 2 <= row_width <= _get_row_width(header)


def _get_row_width(row: Row) -> int:
    """Return the number of cells without the trailing empty ones."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _read_rows(
    lines: list[str], line_offset: int, delimiter: str, header: Row, name: str
) -> dict[int, Row]:
    """Return the rows by line number, padded to the header's width."""
    # Without `strict`, an unclosed quote would silently absorb all later rows.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    for raw_row in reader:
        line_number = line_offset + reader.line_num
        row = [cell.strip() for cell in raw_row]
        if any(row[len(header) :]):
            raise GeohsiError(
                f"Line {line_number} of {name} has {len(row)} cells, but the header has "
                f"{len(header)}. A value that contains the delimiter {delimiter!r} needs quotes."
            )
        row = row[: len(header)] + [""] * (len(header) - len(row))
        if any(row) and row != header:
            rows[line_number] = row
    return rows


def _find_remarks(cells: pd.DataFrame) -> np.ndarray:
    """Return whether each row has only a first cell, with a phrase that no data row has there."""
    first_column = cells.iloc[:, 0]
    is_remark = (cells.iloc[:, 1:] == "").all(axis=1).to_numpy(copy=True)
    candidates = first_column[is_remark]
    is_data = candidates.isin(first_column[~is_remark])
    is_data |= candidates.str.fullmatch(_SINGLE_WORD_PATTERN)
    is_remark[is_remark] = ~(is_data.to_numpy(bool) | candidates.map(_is_geometry).to_numpy(bool))
    return is_remark


def _normalize_column_name(column: str) -> str:
    """Return the name without its case, its punctuation and a unit in brackets."""
    return re.sub(r"[(\[].*|[\W_]", "", column).casefold()


def _is_geometry(cell: str) -> bool:
    """Return whether a cell starts like WKT, hexadecimal WKB or GeoJSON."""
    return any(pattern.match(cell) for pattern in (_WKT, _HEX_WKB, _GEOJSON))


def _has_locations(
    header: Row, rows: list[Row], coordinates: Sequence[str] | str | None, crs: CRS | None
) -> bool:
    """Return whether `header` names a column of geometries or two columns of coordinates."""
    if len(header) == 1 and set(header[0]) & set(_DELIMITERS):
        return False
    for index in _find_geometry_names(header, coordinates):
        cells = [row[index].strip() for row in rows if index < len(row)]
        # A title such as "Plot geometry" or "Footprint" has other text below it.
        if any(map(_is_geometry, cells)) or (len(cells) == _SAMPLE_ROW_COUNT and not any(cells)):
            return True
    return bool(_find_coordinate_columns(header, coordinates, crs))


def _find_geometry_names(header: Row, coordinates: Sequence[str] | str | None) -> list[int]:
    """Return the indexes of the columns whose names suggest geometries."""
    names = [_normalize_column_name(column) for column in header]
    if coordinates is None:
        return [index for index, name in enumerate(names) if _GEOMETRY_NAME.fullmatch(name)]
    if isinstance(coordinates, str):
        expected = _normalize_column_name(coordinates)
        return [index for index, name in enumerate(names) if name == expected]
    return []


def _select_geometry_column(
    cells: pd.DataFrame, coordinates: Sequence[str] | str | None, name: str
) -> str | None:
    """Return the name of the only column that contains geometries, if there is one."""
    candidates = cells.columns[_find_geometry_names(list(cells.columns), coordinates)]
    columns = [column for column in candidates if any(map(_is_geometry, cells[column]))]
    if len(columns) > 1:
        raise GeohsiError(
            f"{name} has geometries in the columns {format_list(columns)}. Name one with ",
            Argument("coordinates"),
            ".",
        )
    return columns[0] if columns else None


def _find_coordinate_columns(
    header: Row, coordinates: Sequence[str] | str | None, crs: CRS | None
) -> list[str]:
    """Return the x columns followed by the y columns, or nothing if either is absent."""
    if isinstance(coordinates, str):
        return []
    if coordinates is not None:
        x_name, y_name = map(_normalize_column_name, coordinates)
        candidates = [({x_name}, {y_name})]
    elif crs and not crs.is_geographic:
        candidates = [_PROJECTED_NAMES, _GEOGRAPHIC_NAMES]
    else:
        candidates = [_GEOGRAPHIC_NAMES, _PROJECTED_NAMES]
    for x_names, y_names in candidates:
        x_columns = [column for column in header if _normalize_column_name(column) in x_names]
        y_columns = [column for column in header if _normalize_column_name(column) in y_names]
        if x_columns and y_columns:
            return x_columns + y_columns
    return []


def _make_header_error(
    text: str, name: str, coordinates: Sequence[str] | str | None
) -> GeohsiError:
    """Return the error for a file in which no columns of coordinates were found."""
    expected = "two columns such as x and y or lon and lat, or a column of WKT such as geometry"
    if coordinates is not None:
        expected = f"two columns of coordinates, or one of WKT, called {coordinates!r}"
    first_line = text.partition("\n")[0][:80]
    return GeohsiError(
        f"No line of {name} names {expected}. The file starts with {first_line!r}. Pass ",
        Argument("coordinates", ["east", "north"]),
        " or ",
        Argument("coordinates", "outline"),
        " with its column names.",
    )


def _parse_points(
    cells: pd.DataFrame, columns: list[str], decimal: str | None, crs: CRS | None, name: str
) -> tuple["GeoSeries", str | None]:
    """Return the points of all but the summary rows, and the table's default decimal mark."""
    import geopandas

    if len(columns) > 2:
        raise GeohsiError(
            f"{name} has the coordinate columns {format_list(columns)}. Name two with ",
            Argument("coordinates"),
            ".",
        )
    if not crs and _normalize_column_name(columns[0]) in _GEOGRAPHIC_NAMES[0]:
        crs = CRS.from_epsg(4326)
    is_geographic = bool(crs and crs.is_geographic)
    axes = [cells[column].mask(has_summary_label(cells[column])) for column in columns]
    default_decimal = infer_decimal_mark(pd.concat(axes), allow_thousands=not is_geographic)
    default_decimal = default_decimal or cells.attrs["decimal"]
    parse = partial(
        parse_numbers,
        name=name,
        decimal=decimal,
        default_decimal=default_decimal,
        allow_thousands=not is_geographic,
    )
    points = np.column_stack([parse(axis) for axis in axes])
    is_data = ~find_summary_rows(cells, points, name)
    cells, points = cells[is_data], points[is_data]

    if is_geographic and (is_out_of_range := (np.abs(points) > (360, 90)).any(axis=1)).any():
        row = cells.loc[is_out_of_range, columns].iloc[0]
        raise GeohsiError(
            f"Line {row.name} of {name}: {format_list(row)} are not a longitude and a latitude. "
            "Pass their CRS as ",
            Argument("crs"),
            ", or their order as ",
            Argument("coordinates"),
            ".",
        )
    geometry = geopandas.GeoSeries.from_xy(*points.T, index=cells.index, crs=crs)
    geometry[~np.isfinite(points).all(axis=1)] = None
    return geometry, default_decimal


def _parse_geometries(cells: pd.Series, crs: CRS | None, name: str) -> "GeoSeries":
    """Parse a column of geometries. Unless `crs` is given, they must all declare the same one."""
    import geopandas
    from shapely.errors import ShapelyError

    geometries, declared = {}, set()
    is_present = ~find_missing_cells(cells).to_numpy() & ~has_summary_label(cells)
    for line, cell in cells[is_present].items():
        with wrap_read_errors(
            f"Line {line} of {name}", ShapelyError, NotImplementedError, LookupError
        ):
            geometries[line], crs_name = _parse_geometry(cell)
        if crs_name and not geometries[line].is_empty:
            declared.add(crs_name)
    if not crs and declared:
        if len(declared) > 1:
            raise GeohsiError(
                f"{name} mixes the CRSs {format_list(sorted(declared))}. Save it in one."
            )
        with wrap_read_errors(name, RuntimeError):
            crs = CRS.from_user_input(declared.pop())
    return geopandas.GeoSeries([geometries.get(line) for line in cells.index], cells.index, crs)


def _parse_geometry(cell: str) -> tuple[Any, str | None]:
    """Parse WKT, EWKT, hexadecimal WKB or GeoJSON. Return the geometry and the CRS it declares."""
    import shapely

    if cell.startswith("{"):
        # GeoJSON is in longitude and latitude, unless it has the "crs" member of the 2008 version.
        crs_member = json.loads(cell).get("crs")
        crs_name = crs_member["properties"]["name"] if crs_member else "EPSG:4326"
        return shapely.from_geojson(cell), crs_name
    if _HEX_WKB.match(cell):
        geometry = shapely.from_wkb(cell)
        srid = shapely.get_srid(geometry)
    else:
        geometry = shapely.from_wkt(" ".join(_SRID_PREFIX.sub("", cell).split()))
        prefix = _SRID_PREFIX.match(cell)
        srid = int(prefix[1]) if prefix else 0
    return geometry, f"EPSG:{srid}" if srid else None
