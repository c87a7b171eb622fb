"""Detecting from its files whether a source is a scene or a time series."""

import warnings
from pathlib import Path
from typing import Any, Literal

from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from .dated import IMAGE_SUFFIXES, find_file_date
from .files import File
from .formats.zarr import is_store, open_store
from .options import ReadOptions
from .readers import Reader, list_readers
from .sources import Sources
from .stacks import is_netcdf_series

SourceKind = Literal["scene", "series"]

_STAC_SUFFIXES = (".json", ".geojson")


def detect_source_kind(source: Any, *, prefer_series: bool = False) -> SourceKind:
    """Return whether `open_scene` or `open_series` should open a source. No pixel is read.

    A series is a store or NetCDF file with dates, products of several dates, Planet's files, STAC
    items, or a directory or archive of other images. Any other source is a scene.

    Parameters
    ----------
    source
        A path, glob or URL, or a list of them.
    prefer_series
        Whether rasters that belong to no known product are a series.

    Raises
    ------
    GeohsiError
        If such rasters have different dates in their names, and `prefer_series` is false. They may
        be the tiles of a scene or the dates of a series.
    """
    sources = Sources.from_argument(source)
    for entry in sources.entries:
        stores = [part for part, _ in entry.parts if not isinstance(part, File)]
        if stores and not entry.files:
            return "series" if "time" in stores[0].dims else "scene"

    files = sources.files
    if any(is_netcdf_series(file) for file in files):
        return "series"
    if readers := [reader for reader in list_readers() if any(map(reader.matches, files))]:
        return _detect_product_kind(sources, readers)
    has_container = any(entry.is_container for entry in sources.entries)
    if prefer_series or has_container or all(file.suffix in _STAC_SUFFIXES for file in files):
        return "series"
    _reject_different_dates([file for file in files if file.suffix in IMAGE_SUFFIXES])
    return "scene"


def detect_store_kind(path: str) -> SourceKind | None:
    """Return the kind of a local Zarr store, or None if `path` is anything else."""
    local_path = Path(path).expanduser()
    if not is_store(local_path):
        return None
    return "series" if "time" in open_store(local_path).dims else "scene"


def can_hold_series(source: str) -> bool:
    """Return whether `source` is more than a single image, mask, sidecar or STAC item."""
    (entry,) = Sources.from_argument(source).entries
    return len(entry.files) != 1 or is_netcdf_series(entry.files[0])


def _detect_product_kind(sources: Sources, readers: list[Reader]) -> SourceKind:
    """Return the kind that all `readers` support. If they support both, count the dates."""
    if not all(reader.reads_series for reader in readers):
        return "scene"
    if not all(reader.reads_scenes for reader in readers):
        return "series"
    # Opening the source reports the same warnings.
    with warnings.catch_warnings(action="ignore", category=GeohsiWarning):
        products = sources.read_products(ReadOptions(is_series=True))
    return "series" if len({product.date for product in products}) > 1 else "scene"


def _reject_different_dates(images: list[File]) -> None:
    if len(images) > 1 and len({find_file_date(image) for image in images} - {None}) > 1:
        raise GeohsiError(
            f"{format_list((image.name for image in images), 2)} may be scenes or the dates of a "
            "series. Pass ",
            Argument("kind", "scene"),
            " or ",
            Argument("kind", "series"),
            ".",
        )
