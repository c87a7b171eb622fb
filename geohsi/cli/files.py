"""`geohsi info` and `geohsi ingest`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import geohsi

from ..core.errors import GeohsiError, format_heading, format_list
from .command import CommandResult
from .imagery import ImageryOptions, get_accessor
from .options import Indices, Sources
from .outputs import Format, OutputOptions

if TYPE_CHECKING:
    import xarray as xr

    from ..grid import Grid

_HEADING_WIDTH = 18
_MAX_LISTED_ITEMS = 20


def describe_source(
    sources: Annotated[
        list[str], Argument(metavar="SOURCE", help="A scene, a series, a result or a model file.")
    ],
    imagery: ImageryOptions,
) -> CommandResult:
    """Describe a scene, a series, a map, values or a model."""
    from ..grid import Grid

    if len(sources) == 1 and _is_model_file(Path(sources[0]).expanduser()):
        model = geohsi.load_model(sources[0])
        return CommandResult(str(model), model.summary())

    properties = _describe_result(sources[0], imagery.variable) if len(sources) == 1 else None
    if properties is None:
        image = imagery.open(sources)
        properties = _describe_series(image) if "time" in image.dims else _describe_scene(image)
        properties |= _describe_grid(Grid.from_xarray(image))
    lines = [
        format_heading(name).ljust(_HEADING_WIDTH) + _format_property(value)
        for name, value in properties.items()
    ]
    return CommandResult("\n".join(lines), properties)


def ingest_source(
    sources: Sources,
    output: OutputOptions,
    *,
    append: Annotated[
        bool, Option("--append", help="Add the dates of a series to the store, on its grid.")
    ] = False,
    index: Indices = None,
    imagery: ImageryOptions,
) -> CommandResult:
    """Copy a scene or series to a Zarr store, or add to one.

    Later commands read the store faster, and need none of these options.
    """
    # The writer is atomic, so the store may be among the sources, or lie in a delivery's directory.
    store_path = output.path.expanduser().resolve()
    protected_sources = [
        source
        for source in sources
        if not store_path.is_relative_to(Path(source).expanduser().resolve())
    ]
    target = replace(output, overwrite=output.overwrite or append).check(
        [Format.ZARR], [*protected_sources, *imagery.list_input_paths()]
    )
    if append:
        imagery = replace(imagery, kind="series")
        if store_path.exists() and not (imagery.like or imagery.clip):
            # Reading onto the store's grid avoids a second resampling.
            imagery = replace(imagery, like=str(store_path))
    image = imagery.open(sources)
    if index:
        image = get_accessor(image).compute_index(index)
    geohsi.write_zarr(image, target.path, overwrite=output.overwrite, append=append)
    return target.report()


def _is_model_file(path: Path) -> bool:
    """Return whether `path` has the suffix or the first bytes of a safetensors file."""
    if path.suffix == ".safetensors":
        return True
    if not path.is_file():
        return False
    # The file starts with the length of its JSON header, as a little-endian uint64.
    with path.open("rb") as file:
        return file.read(10)[4:] == b'\0\0\0\0{"'


def _describe_result(source: str, variable: str | None) -> dict[str, Any] | None:
    """Describe a GeoTIFF or store of dates, a named quantity or classes, or return None."""
    from ..core.legend import Legend
    from ..grid.dates import DATE_DTYPE
    from ..io.files import File
    from ..io.source_kind import detect_store_kind
    from ..io.tiles import read_rasters

    if File.from_path(source).suffix not in (".tif", ".tiff", ".zarr"):
        return None
    if detect_store_kind(source) == "series":
        return None
    try:
        raster, *other_tiles = read_rasters(source, variable)
    except GeohsiError:  # if it is unreadable, opening it as imagery reports the cause
        return None
    names = {code: name for code, name in raster.class_names.items() if name}
    legend = Legend.from_codes(raster.class_codes or names, names)
    holds_dates = raster.dtype == DATE_DTYPE
    if other_tiles or not (holds_dates or raster.quantity or legend.codes):
        return None
    if holds_dates:
        return {"kind": "dates", "bands": raster.band_count, **_describe_grid(raster.grid)}
    if raster.quantity:
        return {"kind": "values", "quantity": raster.quantity, **_describe_grid(raster.grid)}
    return {
        "kind": "map" if raster.band_count == 1 else "probabilities",
        "classes": dict(zip(map(str, legend.codes), legend.display_names, strict=True)),
        **_describe_grid(raster.grid),
    }


def _describe_scene(scene: "xr.Dataset") -> dict[str, Any]:
    wavelength_range = None
    if "wavelength" in scene.coords:
        wavelengths = scene.wavelength.to_numpy().tolist()
        wavelength_range = [round(min(wavelengths), 2), round(max(wavelengths), 2)]
    return {
        "kind": "scene",
        "bands": scene.sizes["band"],
        "bad_bands": int((~scene.good_band).sum()) if "good_band" in scene.coords else 0,
        "wavelength_range": wavelength_range,
        "lidar_layers": scene.sizes.get("layer", 0),
    }


def _describe_series(cube: "xr.DataArray") -> dict[str, Any]:
    dates = cube.time.dt.strftime("%Y-%m-%d").to_numpy().tolist()
    return {
        "kind": "series",
        "bands": cube.band.to_numpy().tolist(),
        "dates": len(dates),
        "first_date": min(dates),
        "last_date": max(dates),
    }


def _describe_grid(grid: "Grid") -> dict[str, Any]:
    pixel_size = bounds = None
    if (transform := grid.transform) is not None:
        pixel_size = [math.hypot(transform.a, transform.d), math.hypot(transform.b, transform.e)]
        bounds = list(grid.bounds)
    return {
        "rows": grid.shape[0],
        "columns": grid.shape[1],
        "crs": grid.crs.to_string() if grid.crs else None,
        "pixel_size": pixel_size,
        "bounds": bounds,
    }


def _format_property(value: Any) -> str:
    if isinstance(value, dict):
        value = [name if name == code else f"{code} = {name}" for code, name in value.items()]
    if isinstance(value, list):
        return format_list(map(_format_property, value), _MAX_LISTED_ITEMS)
    if isinstance(value, float):
        return f"{value:.10g}"
    return "unknown" if value is None else str(value)
