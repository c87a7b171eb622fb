"""Opening a hyperspectral scene with its LiDAR."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ..core.errors import Argument, GeohsiError, build_argument_error, rename_arguments
from ..grid import Grid, align_to_grid
from .acquisition import Acquisition
from .calibration import record_stored_values
from .clip import TargetArea
from .files import File
from .formats.detection import NamedSource, Source, read_raster
from .formats.las import LAS_SUFFIXES
from .formats.units import convert_to_nanometres
from .options import BandNames, ReadOptions
from .point_clouds import rasterize_point_clouds
from .raster import Chunks, Raster
from .sources import is_sidecar, record_provenance, to_source_list
from .stac import read_heights, read_items
from .stac_items import load_items
from .tiles import (
    are_disjoint,
    group_band_files,
    list_raster_parts,
    mosaic_rasters,
    mosaic_tiles,
    read_rasters,
)

# With this many bands, no real spectrum is 0 throughout, so such a pixel is nodata.
_MIN_BANDS_FOR_ZERO_NODATA = 10


@record_provenance
def open_scene(
    source: Source | Sequence[Source],
    *,
    lidar: Source | Sequence[Source] | None = None,
    like: Any = None,
    bands: BandNames = None,
    wavelengths: ArrayLike | None = None,
    fwhm: ArrayLike | None = None,
    variable: str | None = None,
    lidar_variable: str | None = None,
    nodata: float | None = None,
    scale: float | None = None,
    offset: float | None = None,
    cloud: str | None = None,
    clear: int | Sequence[int] = (),
    chunks: Chunks = None,
) -> xr.Dataset:
    """Open a hyperspectral scene lazily.

    Parameters
    ----------
    source
        A GeoTIFF, an ENVI header or data file, a MATLAB, NEON HDF5 or NetCDF file, a Zarr store or
        an xarray object; a product of EnMAP, EMIT, PRISMA, Sentinel-2, Landsat or HLS; a STAC item;
        or a list or glob of tiles, of which the first wins where they overlap. Files of one band
        that cover the same ground are stacked. A path may be a URL.
    lidar
        A raster file, an xarray object, STAC items, or LAS or LAZ points. It is aligned to the
        scene by its georeferencing, or must have the scene's shape if either has none. A glob is a
        mosaic, and so is a list of rasters that do not overlap; any other list holds layers.
    like
        An xarray object whose grid to use, or polygons to clip to.
    bands
        The bands to read of a product that names them, such as ``["red", "nir"]``.
    wavelengths
        The centre of each band, in nanometres or micrometres, instead of the file's.
    fwhm
        The full width at half maximum in nanometres, of each band or of all, instead of the
        file's. Spectral libraries are resampled with it.
    variable, lidar_variable
        Which array to read from a file or Dataset that holds several: ``"struct.field"`` in
        MATLAB, ``"group/name"`` in NetCDF.
    nodata
        The stored value that marks no data in the spectra, instead of the file's. If neither
        gives one, -9999 does, and so does 0 in all of ten or more bands. NaN keeps both as data.
    scale, offset
        The spectra are ``stored * scale + offset``. Each overrides the source's own value.
    cloud, clear
        The name of the cloud mask of a STAC item or of a product with a file for each band, and
        its clear values. Known masks are applied by default.
    chunks
        Chunk size in pixels, or one each for y and x. By default it follows the file's layout.

    Returns
    -------
    xarray.Dataset
        ``spectra(band, y, x)`` and, if given, ``lidar(layer, y, x)``: float32, with the file's
        scaling applied and NaN for no data. ``band`` counts from 1, and has the coordinates
        ``wavelength`` (nm), ``fwhm`` (nm) and ``good_band`` where they are known.
    """
    options = ReadOptions(
        is_series=False,
        variable=variable,
        bands=bands,
        scale=scale,
        offset=offset,
        cloud=cloud,
        clear=tuple(np.ravel(clear).tolist()),
    )
    products, parts = _find_products(source, options)
    tiles = [*products, *group_band_files([_read_spectra(part, variable) for part in parts])]
    if wavelengths is not None:
        tiles = [_drop_wavelengths(tile) for tile in tiles]  # which may differ between the tiles
    raster = mosaic_tiles(
        [_override_decoding(t, nodata, options) for t in tiles], "spectra", chunks
    )
    area = TargetArea.from_like(like, raster.grid)
    spectra = raster.to_dask(chunks)
    if like is not None:
        spectra = align_to_grid(
            spectra, raster.grid, area.grid, name=raster.name, value_kind="spectra"
        )
        spectra = area.clip_values(spectra)

    coords = area.grid.build_coords() | _build_band_coords(raster, wavelengths, fwhm)
    if products and raster.band_names:
        coords["band_name"] = ("band", list(raster.band_names))
    scene = xr.Dataset({"spectra": (("band", "y", "x"), spectra)}, coords)
    if like is None:
        record_stored_values(scene["spectra"], raster, chunks)

    if lidar is not None:
        with rename_arguments(variable="lidar_variable"):
            layers = _read_lidar_layers(lidar, lidar_variable, area.grid)
    elif parts and all(_has_variables(part, "spectra", "lidar") for part in parts):
        layers = [_mosaic_heights([read_raster(part, "lidar", (2, 3)) for part in parts])]
    else:
        return scene
    aligned = []
    for layer in layers:
        # By its own band count, a layer would be read in far larger chunks than the spectra.
        shape = max(len(spectra), layer.band_count), *layer.grid.shape
        values = layer.to_dask(layer.choose_chunk_shape(shape))
        aligned.append(
            align_to_grid(values, layer.grid, area.grid, name=layer.name, value_kind="heights")
        )
    heights = da.concatenate(aligned).rechunk((-1, *spectra.chunks[1:]), method="tasks")
    return scene.assign(lidar=(("layer", "y", "x"), heights))


def _find_products(
    source: Any, options: ReadOptions
) -> tuple[list[Acquisition], list[NamedSource]]:
    """Return the acquisitions of STAC items and known products, and the remaining rasters."""
    sources, products = read_items(source, options)
    if not options.variable:
        products += sources.read_products(options)
    items = sources.list_unread_entries(products)
    for item in items:
        if item.is_container:
            raise GeohsiError(f"{item.name} holds no product that geohsi knows. Name a file in it.")
    parts = list_raster_parts(items, sidecars=not products)

    product_files = {file for product in products for file in product.files}
    if product_files:
        part_names = {name for _, name in parts}
        sources.check_all_read(
            lambda part: part[1] in part_names or _is_among(part, product_files),
            "A directory or glob that holds a product is read as that product alone.",
        )
    if parts or not all(product.band_names for product in products):
        if options.bands:
            raise GeohsiError(
                Argument("bands"),
                " is for products that name their bands. Select others with .isel.",
            )
        options.reject_arguments("cloud", source="a scene that has no mask to choose")
    return products, parts


def _is_among(part: NamedSource, files: set[File]) -> bool:
    return isinstance(part[0], File) and part[0] in files


def _has_variables(part: NamedSource, *names: str) -> bool:
    return isinstance(part[0], xr.Dataset) and set(names) <= set(part[0].variables)


def _read_spectra(part: NamedSource, variable: str | None) -> Raster:
    if not variable and _has_variables(part, "spectra"):
        variable = "spectra"
    return read_raster(part, variable, (3,))


def _override_decoding(
    tile: Acquisition, nodata: float | None, options: ReadOptions
) -> Acquisition:
    """Return `tile` with the user's nodata, scale and offset instead of its own."""
    rasters = []
    for raster in tile.rasters:
        if nodata is not None:
            raster = replace(raster, nodata=nodata)
        elif raster.nodata is None and raster.band_count >= _MIN_BANDS_FOR_ZERO_NODATA:
            raster = replace(raster, mask_all_zero=True)
        rasters.append(options.calibrate_raster(raster))
    return replace(tile, rasters=rasters)


def _drop_wavelengths(tile: Acquisition) -> Acquisition:
    return replace(tile, rasters=[replace(raster, wavelength=None) for raster in tile.rasters])


def _build_band_coords(raster: Raster, wavelengths: Any, fwhm: Any) -> dict[str, Any]:
    """Return the coordinates along ``band``, with the user's values instead of the file's."""
    centres, widths = raster.wavelength, raster.fwhm
    if wavelengths is not None:
        units = str(getattr(wavelengths, "attrs", {}).get("units", ""))
        centres = convert_to_nanometres(
            _parse_band_values("wavelengths", wavelengths, raster), units
        )
    if fwhm is not None:
        all_widths = [fwhm] * raster.band_count if np.isscalar(fwhm) else fwhm
        widths = _parse_band_values("fwhm", all_widths, raster)

    coords: dict[str, Any] = {"band": range(1, raster.band_count + 1)}
    if centres is not None:
        coords["wavelength"] = ("band", centres, {"units": "nm"})
    if widths is not None:
        coords["fwhm"] = ("band", widths, {"units": "nm"})
    if raster.good_band is not None:
        coords["good_band"] = ("band", raster.good_band)
    return coords


def _parse_band_values(argument: str, values: Any, raster: Raster) -> np.ndarray:
    """Return an argument that must hold a positive number for each band as float64 (band,)."""
    try:
        numbers = np.asarray(values, np.float64).ravel()
    except (TypeError, ValueError):
        raise build_argument_error(argument, "a list of numbers", values) from None
    if len(numbers) != raster.band_count:
        raise GeohsiError(
            Argument(argument, subject=True),
            f" has {len(numbers)} values, but {raster.name} has {raster.band_count} bands.",
        )
    is_invalid = ~np.isfinite(numbers) | (numbers <= 0)
    if is_invalid.any():
        raise build_argument_error(argument, "numbers over 0", numbers[is_invalid][0].item())
    return numbers


def _mosaic_heights(rasters: Sequence[Raster]) -> Raster:
    return mosaic_rasters([raster.convert_to_metres() for raster in rasters], "heights")


def _read_lidar_layers(lidar: Any, variable: str | None, grid: Grid) -> list[Raster]:
    """Return rasters in metres: one for each entry of `lidar`, and then one for all point clouds.

    Entries that share no pixel are tiles of one raster. So are STAC items of one collection.
    """
    point_files: list[File] = []
    tiles_by_layer: dict[object, list[Raster]] = defaultdict(list)
    entries = to_source_list(lidar)
    for index, entry in enumerate(entries):
        # A shell expands a glob of tiles to their sidecars too.
        if len(entries) > 1 and _is_tile_sidecar(entry):
            continue
        stac_items, sources = load_items(entry)
        for located in stac_items:
            if asset_files := _filter_point_files(list(located.files.values())):
                point_files += asset_files
                continue
            for band_index, raster in enumerate(read_heights(located)):
                tiles_by_layer[located.item.collection_id or index, band_index].append(raster)
        if entry_files := _filter_point_files(sources.files):
            point_files += entry_files
            sources.check_all_read(
                _is_point_file, "List rasters separately from LAS files in lidar=."
            )
        elif sources.entries:
            tiles_by_layer[index] = read_rasters(entry, variable)

    if not (tiles_by_layer or point_files):
        raise GeohsiError(Argument("lidar"), " names only sidecars, and no raster or point cloud.")
    layers = [_mosaic_heights(tiles) for tiles in tiles_by_layer.values()]
    if layers and are_disjoint([layer.grid for layer in layers]):
        layers = [mosaic_rasters(layers, "heights")]
    if point_files:
        layers.append(rasterize_point_clouds(point_files, grid))
    return layers


def _is_tile_sidecar(entry: Any) -> bool:
    if not isinstance(entry, str | os.PathLike):
        return False
    file = File.from_path(entry)
    # Text may be a raster in ASCII, and JSON a STAC item.
    return is_sidecar((file, file.name)) and file.suffix not in (".txt", ".json", ".geojson")


def _is_point_file(part: NamedSource) -> bool:
    return isinstance(part[0], File) and part[0].suffix in LAS_SUFFIXES


def _filter_point_files(files: Sequence[File]) -> list[File]:
    return [file for file in files if file.suffix in LAS_SUFFIXES]
