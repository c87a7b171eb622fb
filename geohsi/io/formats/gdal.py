"""Reading GeoTIFFs, and any other format that GDAL opens."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, Interleaving, MaskFlags
from rasterio.errors import RasterioError
from rasterio.windows import Window

from ...core import remote
from ...core.errors import GeohsiError, format_list
from ...core.fingerprint import compute_fingerprint
from ...core.legend import format_hex_color
from ...grid import Grid
from ...grid.dates import DATE_DTYPE, DATE_UNITS
from ..files import File
from ..gdal_native import VRT_SUFFIXES
from ..raster import Raster, WindowKey, check_size
from .class_tables import read_embedded_class_names, read_sidecar_class_names
from .envi import Header
from .units import (
    convert_to_nanometres,
    convert_widths,
    drop_vertical_crs,
    get_height_unit_metres,
    parse_wavelengths,
)

CLASS_CODES_TAG = "CLASS_CODES"
CLASS_NAME_TAG_PREFIX = "CLASS_"  # followed by the code
WINDOW_TAG = "MODEL_WINDOW"
QUANTITY_TAG = "QUANTITY"

# Other drivers, such as a tile index or a web service, read more than the files that they list.
_DRIVERS_WITH_FILE_LIST = {
    "AAIGrid",
    "EHdr",
    "ENVI",
    "GTiff",
    "HFA",
    "JP2OpenJPEG",
    "JPEG",
    "PNG",
    "VRT",
}
_DRIVERS_WITH_TRUE_ALPHA = {"PNG", "WEBP"}
_VRT_RETRY_COUNT = 5
_OPAQUE = 255
_ALPHA_SAMPLE_SIZE = 64  # pixels
_ALPHA_SAMPLE_CENTRES = (1 / 2, 1 / 6, 5 / 6)


def read_gdal(source: File, header: Header | None = None, *, read_metadata: bool = True) -> Raster:
    """Read the metadata of a raster file, and return it with its pixels unread.

    Parameters
    ----------
    source
        The file.
    header
        An ENVI header beside it, which supplies what the file itself does not state.
    described
        Read the scaling, nodata, wavelengths, classes and alpha bands. A product's reader that
        knows them already can skip this.
    """
    return _retry_remote_vrt(source, partial(_read_raster, source, header, read_metadata))


def _read_raster(source: File, header: Header | None, read_metadata: bool) -> Raster:
    with source.open_dataset() as dataset:
        dtype = _find_common_dtype(dataset, source)
        check_size((dataset.count, *dataset.shape), source)
        paths = _list_fingerprint_paths(dataset, source, read_metadata)
        direct_io = read_metadata and _supports_direct_io(dataset, source)
        alpha_bands = _find_alpha_bands(dataset) if read_metadata else ()
        bands = tuple(band for band in dataset.indexes if band not in alpha_bands)
        shape = (len(bands), dataset.height, dataset.width)
        has_mask = bool(alpha_bands) or _has_mask_band(dataset)
        pixels = _Pixels(source, shape, dtype, direct_io, bands, alpha_bands, has_mask)
        block_shape = (1, 1) if direct_io else dataset.block_shapes[0]
        grid = get_dataset_grid(dataset)
        fields = _read_raster_fields(dataset, bands) if read_metadata else {}
        if read_metadata and not fields["class_names"]:
            has_codes = len(bands) == 1 and dtype.kind in "iu"
            names = read_embedded_class_names(dataset, source) if has_codes else None
            fields["class_names"] = names or read_sidecar_class_names(source, vat=has_codes) or None
    fields = {name: value for name, value in fields.items() if value is not None}
    if header:
        fields = header.get_raster_fields() | fields
        if paths:
            paths += header.file.fingerprint_paths
        if grid.transform is None:
            grid = drop_vertical_crs(header.get_grid(grid.shape))
        elif not grid.crs:
            grid = drop_vertical_crs(replace(grid, crs=header.get_grid(grid.shape).crs))
    origin = (
        compute_fingerprint(*sorted(paths, key=str), part=source.member or "") if paths else None
    )
    return Raster(str(source), pixels, grid, block_shape, fingerprint=origin, **fields)


def get_dataset_grid(dataset: rasterio.DatasetReader) -> Grid:
    """Return the grid of a dataset. GDAL reports an identity transform if it has none."""
    if dataset.transform.is_identity:
        return Grid(dataset.shape)
    return drop_vertical_crs(Grid(dataset.shape, dataset.transform, dataset.crs))


@dataclass(frozen=True)
class _Pixels:
    """An array (band, y, x) that opens its file when it is sliced. Band numbers count from 1."""

    file: File
    shape: tuple[int, int, int]
    dtype: np.dtype
    direct_io: bool  # read only a window's bytes, and not the whole strips that cross it
    bands: tuple[int, ...]
    alpha_bands: tuple[int, ...]
    has_mask: bool
    ndim = 3

    def __getitem__(self, key: WindowKey) -> np.ndarray:
        bands = np.array(self.bands)[key[0]].tolist()
        rows, columns = range(self.shape[1])[key[1]], range(self.shape[2])[key[2]]
        if not (bands and rows and columns):
            return np.empty((len(bands), len(rows), len(columns)), self.dtype)
        window = Window.from_slices((rows[0], rows[-1] + 1), (columns[0], columns[-1] + 1))
        read = partial(self._read_window, [*bands, *self.alpha_bands], window)
        pixels = _retry_remote_vrt(self.file, read)
        if self.alpha_bands:
            pixels, alpha = pixels[: len(bands)], np.ma.getdata(pixels[len(bands) :])
            pixels = np.ma.array(pixels, mask=np.ma.getmaskarray(pixels) | ~alpha.all(axis=0))
        return pixels[:, :: rows.step, :: columns.step]

    def _read_window(self, bands: list[int], window: Window) -> np.ndarray:
        with self.file.open_dataset(GTIFF_DIRECT_IO=self.direct_io) as dataset:
            masked = _has_mask_band(dataset)
            if len(set(dataset.dtypes)) > 1:  # which rasterio does not read in one call
                layers = [dataset.read(band, window=window, masked=masked) for band in bands]
                stack = np.ma.stack(layers) if masked else np.stack(layers)
                return stack.astype(self.dtype, copy=False)
            out = None
            if self.direct_io and dataset.interleaving == Interleaving.pixel:
                # GDAL transposes slowly, so the buffer has the file's layout.
                shape = (window.height, window.width, len(bands))
                out = np.empty(shape, self.dtype).transpose(2, 0, 1)
            return dataset.read(bands, out, window, masked=masked)


def _retry_remote_vrt[T](file: File, read: Callable[[], T]) -> T:
    """Call `read`, repeatedly for a remote VRT, since GDAL does not retry a truncated response."""
    if file.is_remote and file.suffix in VRT_SUFFIXES:
        deadline = time.monotonic() + remote.RETRY_TIMEOUT_SECONDS
        for delay in remote.RETRY_DELAYS_SECONDS[:_VRT_RETRY_COUNT]:
            with suppress(GeohsiError):
                return read()
            if time.monotonic() > deadline:
                break
            time.sleep(delay)
    return read()


def _has_mask_band(dataset: rasterio.DatasetReader) -> bool:
    """Return whether any band has a mask other than its nodata value or an alpha band."""
    implicit = [MaskFlags.all_valid], [MaskFlags.nodata], [MaskFlags.per_dataset, MaskFlags.alpha]
    return any(flags not in implicit for flags in dataset.mask_flag_enums)


def _find_common_dtype(dataset: rasterio.DatasetReader, source: File) -> np.dtype:
    if not dataset.count:
        names = format_list(
            name.rpartition(":")[2].partition("?")[0] for name in dataset.subdatasets
        )
        raise GeohsiError(
            f"{source} has no bands of its own. It holds: {names or 'nothing'}. "
            "Make a VRT or a GeoTIFF of the subdataset that you need."
        )
    return np.result_type(*{name.replace("complex_int16", "complex64") for name in dataset.dtypes})


def _list_fingerprint_paths(
    dataset: rasterio.DatasetReader, source: File, read_metadata: bool
) -> list[Path | str] | None:
    """Return the paths of all files that the raster depends on, or None if some are unknown."""
    if source.member or (not read_metadata and dataset.driver in ("GTiff", "JP2OpenJPEG")):
        return source.fingerprint_paths
    if source.is_remote:
        is_self_contained = dataset.driver in _DRIVERS_WITH_FILE_LIST - {"VRT"}
        return source.fingerprint_paths if is_self_contained else None
    paths: set[str] = set()
    return list(paths) if _collect_source_paths(dataset, paths) else None


def _collect_source_paths(dataset: rasterio.DatasetReader, paths: set[str]) -> bool:
    """Add a local dataset's files to `paths`, through any VRTs. Return whether all are known."""
    if dataset.driver not in _DRIVERS_WITH_FILE_LIST:
        return False
    if not all(Path(name).is_file() for name in dataset.files):
        return False
    new_paths = {str(Path(name).resolve()) for name in dataset.files} - paths
    paths |= new_paths
    if dataset.driver == "VRT":
        for path in new_paths - {str(Path(dataset.name).resolve())}:
            # A file that does not open is a sidecar, or the bytes of a raw band.
            with suppress(RasterioError), rasterio.open(path) as source_dataset:
                if not _collect_source_paths(source_dataset, paths):
                    return False
    return True


def _supports_direct_io(dataset: rasterio.DatasetReader, source: File) -> bool:
    """Return whether a local TIFF has all its strips, uncompressed and in order.

    GDAL's direct I/O does not check this, and would read a truncated file as zeros.
    """
    if dataset.driver != "GTiff" or dataset.compression is not None or not source.local_path:
        return False
    strip_height, strip_width = dataset.block_shapes[0]

    def get_strip_tag(name: str, strip_index: int, band: int) -> int:
        return int(dataset.get_tag_item(f"BLOCK_{name}_0_{strip_index}", "TIFF", band) or 0)

    last_strip = (dataset.height - 1) // strip_height
    start = get_strip_tag("OFFSET", 0, 1)
    stop = sum(get_strip_tag(name, last_strip, dataset.count) for name in ("OFFSET", "SIZE"))
    item_size = np.dtype(dataset.dtypes[0]).itemsize
    byte_count = dataset.count * dataset.height * dataset.width * item_size
    return strip_width == dataset.width and start > 0 and start + byte_count <= stop <= source.size


def _find_alpha_bands(dataset: rasterio.DatasetReader) -> tuple[int, ...]:
    """Return the numbers of the bands that are masks and not measurements."""
    interpretations = enumerate(dataset.colorinterp, 1)
    bands = tuple(band for band, kind in interpretations if kind == ColorInterp.alpha)
    # GDAL labels any four bands of bytes as RGBA by default, also if the fourth is near infrared.
    is_default = bands == (4,) and dataset.dtypes == ("uint8",) * 4
    is_ambiguous = is_default and dataset.driver not in _DRIVERS_WITH_TRUE_ALPHA
    if len(bands) == dataset.count or (is_ambiguous and not _is_fourth_band_alpha(dataset)):
        return ()
    return bands


def _is_fourth_band_alpha(dataset: rasterio.DatasetReader) -> bool:
    """Decide by the band's name, or else by whether it is mostly opaque in sampled windows."""
    name = (dataset.descriptions[3] or "").lower()
    if "alpha" in name or "nir" in name or "infra" in name:
        return "alpha" in name
    has_evidence = False
    for row_fraction, column_fraction in product(_ALPHA_SAMPLE_CENTRES, repeat=2):
        top = max(int(row_fraction * dataset.height) - _ALPHA_SAMPLE_SIZE // 2, 0)
        left = max(int(column_fraction * dataset.width) - _ALPHA_SAMPLE_SIZE // 2, 0)
        window = Window(left, top, _ALPHA_SAMPLE_SIZE, _ALPHA_SAMPLE_SIZE)
        *colors, fourth = dataset.read(window=window)
        # Clouds and snow saturate every band, so white pixels are no evidence.
        visible = fourth[(fourth > 0) & (np.min(colors, axis=0) < _OPAQUE)]
        if np.count_nonzero(visible == _OPAQUE) < visible.size / 2:
            return False
        has_evidence |= visible.size > 0
    return has_evidence


def _read_raster_fields(dataset: rasterio.DatasetReader, bands: Sequence[int]) -> dict[str, Any]:
    """Return the metadata of `bands` as fields of a `Raster`, with None for those not stated."""

    def select_bands(values: Sequence[Any]) -> list[Any]:
        return [values[band - 1] for band in bands]

    band_tags = [
        _lowercase_keys(dataset.tags(band, "IMAGERY") | dataset.tags(band)) for band in bands
    ]
    descriptions, units = select_bands(dataset.descriptions), select_bands(dataset.units)
    names = tuple(description.lower() for description in descriptions if description)
    scales, offsets = select_bands(dataset.scales), select_bands(dataset.offsets)
    is_scaled = any(offsets) or set(scales) != {1}
    good_band = _parse_numeric_tag(band_tags, "bbl", "good_band")
    return _read_class_fields(dataset) | {
        "band_names": names if len(set(names)) == len(bands) else None,
        "nodata": _combine_nodata(select_bands(dataset.nodatavals), select_bands(dataset.dtypes)),
        "gain": np.array(scales) if is_scaled else None,
        "offset": np.array(offsets) if is_scaled else None,
        "metres_per_unit": get_height_unit_metres(
            units[0] or band_tags[0].get("units"), dataset.crs
        ),
        "dtype": DATE_DTYPE if set(units) == {DATE_UNITS} else None,
        "wavelength": _find_wavelengths(dataset, band_tags, descriptions),
        "fwhm": _find_band_widths(dataset, band_tags),
        "good_band": None if good_band is None else good_band != 0,
    }


def _read_class_fields(dataset: rasterio.DatasetReader) -> dict[str, Any]:
    """Return the colour table, and what `write_geotiff` records of a map in the first band."""
    tags = dataset.tags(1)
    names_by_key = {key.removeprefix(CLASS_NAME_TAG_PREFIX): name for key, name in tags.items()}
    palette = dataset.colormap(1) if dataset.colorinterp[0] == ColorInterp.palette else {}
    return {
        "class_codes": [int(code) for code in tags.get(CLASS_CODES_TAG, "").split()],
        "class_names": {int(key): name for key, name in names_by_key.items() if key.isdecimal()},
        "class_colors": {code: format_hex_color(*color[:3]) for code, color in palette.items()}
        or None,
        "model_window_size": int(tags.get(WINDOW_TAG, 0)) or None,
        "quantity": tags.get(QUANTITY_TAG),
    }


def _find_wavelengths(
    dataset: rasterio.DatasetReader, band_tags: list[dict[str, str]], descriptions: list[Any]
) -> np.ndarray | None:
    """Return nanometres from ENVI's tags, GDAL's tags or the band descriptions, in that order."""
    units = (_lowercase_keys(dataset.tags()) | band_tags[0]).get("wavelength_units", "")
    wavelengths = convert_to_nanometres(_parse_numeric_tag(band_tags, "wavelength"), units)
    if wavelengths is None:
        wavelengths = convert_to_nanometres(
            _parse_numeric_tag(band_tags, "central_wavelength_um"), "um"
        )
    return parse_wavelengths(descriptions) if wavelengths is None else wavelengths


def _find_band_widths(
    dataset: rasterio.DatasetReader, band_tags: list[dict[str, str]]
) -> np.ndarray | None:
    """Return each band's FWHM in nanometres, from ENVI's tags or else GDAL's."""
    centres, widths = (_parse_numeric_tag(band_tags, key) for key in ("wavelength", "fwhm"))
    if centres is None or widths is None:
        return convert_to_nanometres(_parse_numeric_tag(band_tags, "fwhm_um"), "um")
    units = (_lowercase_keys(dataset.tags()) | band_tags[0]).get("wavelength_units", "")
    return convert_widths(widths, centres, units)


def _lowercase_keys(tags: dict[str, str]) -> dict[str, str]:
    return {key.lower(): value for key, value in tags.items()}


def _parse_numeric_tag(band_tags: list[dict[str, str]], *keys: str) -> np.ndarray | None:
    """Return each band's value of the first of `keys` that all bands have."""
    for key in keys:
        if all(key in tags for tags in band_tags):
            return np.array([float(tags[key]) for tags in band_tags])
    return None


def _combine_nodata(values: list[float | None], dtypes: list[str]) -> Any:
    """Return one value if all bands agree, or else one for each, rounded to its band's type."""
    if len(set(map(str, values))) == len(set(dtypes)) == 1 or set(values) == {None}:
        return values[0]
    exact = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        return np.where(np.equal(dtypes, "float32"), exact.astype(np.float32), exact)
