"""Writing features to a GeoPackage, and tables to a CSV."""

import errno
import re
import sqlite3
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ...core.atomic import PathLike, check_suffix, stage_output
from ...core.errors import GeohsiError

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

# Text that a spreadsheet would evaluate as a formula. A negative number is not one.
_FORMULA_PATTERN = re.compile(r"[\t\r]|\s*(?!-\d+([.,]\d+)?\Z)[=+\-@]")
_JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")  # SQLite would apply a stale one to the new file
_STYLE_TABLE = "layer_styles"  # where QGIS saves symbology
_MAX_COLUMN_COUNT = 1998  # SQLite's limit of 2,000, less the primary key and the geometry


@dataclass
class LayerWriter:
    """Appends features to the single layer of a new GeoPackage."""

    path: Path
    feature_count: int = 0

    def append(self, features: "GeoDataFrame", geometry_type: str | None = None) -> None:
        """Append `features`. A named index becomes the primary key."""
        from pyogrio.errors import DataLayerError, DataSourceError

        column_count = len(features.columns) - 1
        if column_count > _MAX_COLUMN_COUNT:
            raise GeohsiError(
                f"{self.path.name} would have {column_count:,} columns, but a GeoPackage holds at "
                f"most {_MAX_COLUMN_COUNT:,}. Write a CSV instead."
            )
        key_column, geometry_column = make_unique_names(["fid", "geom"], features.columns)
        options = {"FID": features.index.name or key_column, "GEOMETRY_NAME": geometry_column}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "'crs' was not provided")
                features.to_file(
                    self.path,
                    driver="GPKG",
                    layer=_get_layer_name(self.path),
                    index=bool(features.index.name),
                    append=self.feature_count > 0,
                    geometry_type=geometry_type,
                    promote_to_multi=False,
                    layer_options=options,
                )
        except (DataLayerError, DataSourceError) as error:
            raise OSError(errno.EIO, str(error)) from error
        self.feature_count += len(features)


@contextmanager
def create_geopackage(path: PathLike, *, overwrite: bool, job: str = "") -> Iterator[LayerWriter]:
    """Yield a writer for a GeoPackage that appears at `path` only if the block succeeds.

    An existing file is replaced only if `is_replaceable_geopackage`, and its QGIS styles are kept.
    """
    import pyogrio

    check_suffix(path, "GeoPackage")
    with stage_output(
        path,
        overwrite=overwrite,
        is_replaceable=is_replaceable_geopackage,
        job=job,
        sidecar_suffixes=_JOURNAL_SUFFIXES,
    ) as staging_path:
        for stale_file in staging_path.parent.iterdir():
            stale_file.unlink()
        yield LayerWriter(staging_path)
        target = Path(path).expanduser().resolve()
        if target.exists() and _STYLE_TABLE in _list_tables(target):
            styles = pyogrio.read_dataframe(target, layer=_STYLE_TABLE)
            pyogrio.write_dataframe(styles, staging_path, layer=_STYLE_TABLE)


def is_replaceable_geopackage(path: Path) -> bool:
    """Return whether the file holds no table or view but the layer that is named after it."""
    if not path.is_file():
        return False
    try:
        tables = _list_tables(path)
    except sqlite3.DatabaseError:  # it is locked or damaged, so its contents are unknown
        return False
    layer = _get_layer_name(path).lower()
    system_prefixes = ("gpkg_", "sqlite_", f"rtree_{layer}_")
    return all(name in (layer, _STYLE_TABLE) or name.startswith(system_prefixes) for name in tables)


def write_csv(table: pd.DataFrame, path: PathLike, *, overwrite: bool) -> None:
    """Write `table` as UTF-8 with the byte order mark that Excel needs, escaping formulas."""
    table = table.reset_index(drop=not table.index.name)
    text = table.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"])
    table = table.assign(**{name: text[name].astype(object).map(_escape_formula) for name in text})
    with stage_output(path, overwrite=overwrite) as staging_path:
        table.rename(columns=_escape_formula).to_csv(
            staging_path,
            index=False,
            encoding="utf-8-sig",
            lineterminator="\r\n",
            float_format="%.15g",
        )


def make_unique_names(names: Iterable[str], existing_names: Iterable[object]) -> list[str]:
    """Append `_2`, `_3` and so on to names that are taken. As in SQLite, case is ignored."""
    taken = {str(name).casefold() for name in existing_names}
    unique_names = []
    for name in names:
        candidate, suffix = name, 1
        while candidate.casefold() in taken:
            suffix += 1
            candidate = f"{name}_{suffix}"
        taken.add(candidate.casefold())
        unique_names.append(candidate)
    return unique_names


def _get_layer_name(path: Path) -> str:
    """Return the file's stem, with a leading underscore if its beginning is reserved."""
    return re.sub(r"^(?=gpkg|sqlite_|\W)", "_", path.stem, flags=re.IGNORECASE)


def _list_tables(path: Path) -> list[str]:
    """Return the lower-case names of all tables and views, whether or not they are layers."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
        try:
            query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
            return [name.lower() for (name,) in database.execute(query)]
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                return []
            raise


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell
