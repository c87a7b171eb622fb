"""`geohsi segment-objects`, `geohsi segment-crowns` and `geohsi zonal-stats`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import geohsi

from ..core.errors import GeohsiError
from .command import CommandResult
from .imagery import Image, ImageryOptions, SceneOptions, get_accessor
from .label_options import FeatureOptions
from .options import InferenceOptions, MaxNovelty, PixelMask, Sources, Surface
from .outputs import MAP, TABLE, Batch, Format, OutputOptions

if TYPE_CHECKING:
    import xarray as xr

_VALUE_COLUMNS = ["mean", "std", "min", "max"]


@dataclass(frozen=True)
class ObjectModelOptions(InferenceOptions):
    """The model that gives each object its class or value."""

    model_path: Annotated[
        str | None,
        Option("--model", metavar="FILE", help="With .gpkg: give each its class or value."),
    ] = None
    max_novelty: MaxNovelty = None


def segment_objects(
    sources: Sources,
    output: OutputOptions,
    *,
    size: Annotated[int, Option(metavar="N", help="The mean number of pixels in an object.")] = 100,
    inference: ObjectModelOptions,
    imagery: ImageryOptions,
) -> CommandResult:
    """Segment imagery into objects, such as fields.

    The output is polygons with their statistics (.gpkg), or ids as a GeoTIFF or a Zarr store
    (.zarr).
    """
    batch = Batch.plan(sources, imagery, output, MAP, [inference.model_path])
    return _run_segmentation(
        batch, lambda image: get_accessor(image).segment_objects(size=size), inference
    )


def segment_crowns(
    sources: Sources,
    output: OutputOptions,
    *,
    min_height: Annotated[
        float, Option(metavar="METRES", help="Lower pixels belong to no crown.")
    ] = 2.0,
    min_distance: Annotated[
        float, Option(metavar="METRES", help="The minimum distance between two tree tops.")
    ] = 2.0,
    layer: Annotated[
        int, Option(metavar="N", help="The LiDAR layer that holds the heights, from 0.")
    ] = 0,
    mask: PixelMask = None,
    surface: Surface = None,
    inference: ObjectModelOptions,
    scene: SceneOptions,
) -> CommandResult:
    """Delineate tree crowns in a scene's canopy height.

    The output is polygons with their statistics (.gpkg), or ids as a GeoTIFF or a Zarr store
    (.zarr).
    """

    def segment(image: Image) -> "xr.DataArray":
        return image.hsi.segment_crowns(
            min_height, min_distance=min_distance, mask=mask, layer=layer, surface=surface
        )

    batch = Batch.plan(sources, scene, output, MAP, [inference.model_path, mask])
    return _run_segmentation(batch, segment, inference, layer)


def compute_zonal_statistics(
    raster: Annotated[
        str, Argument(metavar="RASTER", help="A map, probabilities, values or a series.")
    ],
    polygons: Annotated[
        str, Argument(metavar="POLYGONS", help="A vector file, a CSV or a raster of ids.")
    ],
    output: OutputOptions,
    *,
    holds: Annotated[
        Literal["classes", "values"] | None,
        Option(help="What the raster holds. By default, one band of integers holds classes."),
    ] = None,
    variable: Annotated[
        str | None, Option(metavar="NAME", help="The array to read, of several in a store.")
    ] = None,
    features: FeatureOptions,
) -> CommandResult:
    """Give each polygon its class, mean value or series.

    The output is a GeoPackage (.gpkg) or a table (.csv), which keeps the polygons' own columns.
    """
    target = output.check(TABLE, [raster, polygons])
    table = geohsi.zonal_stats(raster, polygons, holds=holds, variable=variable, **asdict(features))
    target.write(table)
    return target.report(polygons=len(table))


def _run_segmentation(
    batch: Batch,
    segment: Callable[[Image], "xr.DataArray"],
    options: ObjectModelOptions,
    height_layer: int = 0,
) -> CommandResult:
    """Write the ids that `segment` returns, or to a GeoPackage their polygons and statistics."""
    if batch.format is not Format.GEOPACKAGE:
        if options.model_path:
            raise GeohsiError("--model adds columns to polygons, so --output must end in .gpkg.")
        return batch.run(segment)
    arguments = asdict(options)
    model_path = arguments.pop("model_path")
    model = geohsi.load_model(model_path) if model_path else None

    def describe_objects(image: Image) -> Any:
        ids, has_lidar = segment(image), "layer" in image.dims
        if (model is None and not has_lidar) or not ids.any():
            return ids
        table = None
        if model is not None:
            accessor = get_accessor(image)
            apply_model = accessor.probabilities if model.legend else accessor.predict
            table = geohsi.zonal_stats(apply_model(model, **arguments), ids)
        if has_lidar:
            heights = geohsi.zonal_stats(image.lidar.isel(layer=height_layer, drop=True), ids)
            table = heights.drop(columns=_VALUE_COLUMNS) if table is None else table
            table = table.join(heights[_VALUE_COLUMNS].add_prefix("lidar_"))
        return table

    return batch.run(describe_objects, model)
