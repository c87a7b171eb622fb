"""Polygonisation: converting the patches of a class map, or objects, to polygons.

The map is traced in strips of whole rows. A patch's outline is a directed chain of vertices at
pixel corners, with the patch on its left. Vertices are buffered until their patch ends, and only
then linked into rings, so no polygon is split at a strip's border or merged afterwards.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import dask
import numpy as np
import xarray as xr

from ..core.atomic import PathLike, get_tile_directory
from ..core.legend import Legend
from ..core.progress import create_progress_bar
from ..grid import Grid
from ..grid.areas import PixelAreas
from ..grid.chunks import rechunk_spatially
from ..io.formats.detection import Source
from ..io.writers.stream import (
    SavedBlocks,
    compute_blocks,
    compute_job_token,
    load_block,
    warn_of_no_data,
)
from ..io.writers.tables import create_geopackage
from .classes import build_class_columns
from .object_ids import OBJECT_ID, convert_to_ids, holds_object_ids
from .opening import NO_CODE, TILE_SIZE, open_array, open_map
from .patches import CompressedTile, find_components, label_patches

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_STRIP_PIXELS = 2**20
_BATCH_VERTICES = 2**19

_NORTH, _EAST, _SOUTH, _WEST = _DIRECTIONS = range(4)
# For each direction, the pixel on the left of an edge that leaves a corner, as a row and column
# offset from the corner's upper left pixel.
_LEFT_PIXEL_OFFSETS = ((0, 0), (0, 1), (1, 1), (1, 0))
# A corner, and the directions in which an outline enters and leaves it.
_VERTEX_DTYPE = np.dtype([("row", "i4"), ("column", "i4"), ("incoming", "u1"), ("outgoing", "u1")])


@dataclass(frozen=True)
class _Outlines:
    """Polygons in pixel coordinates, with the code and the ground area of each."""

    polygons: np.ndarray
    codes: np.ndarray
    areas: np.ndarray

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(
            np.concatenate([part.polygons for part in parts]),
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.areas for part in parts]),
        )


_NO_OUTLINES = _Outlines(np.zeros(0, object), np.zeros(0, np.int64), np.zeros(0))


def write_vector(
    map: Source, path: PathLike, *, overwrite: bool = False, progress: bool = True
) -> None:
    """Write a class map, or objects, as polygons in a GeoPackage, atomically.

    Each 4-connected patch of one code becomes a valid polygon with ``class_code``, ``class_name``,
    ``class_color`` and ``area_ha``, or ``area_pixels`` if the map has no CRS. Nodata is left out.
    Apply `sieve` first, or every isolated pixel becomes a polygon. Each object from
    `segment_objects` or `segment_crowns` becomes a polygon with its ``object_id`` and area.

    Computed tiles are kept in ``<path>.partial``, so an interrupted call resumes when repeated.

    Parameters
    ----------
    map
        A class map or object ids, as an array or a path. A lazy map is computed tile by tile.
        Without a declared nodata, 0 is a class.
    path
        The file to write, ending in ``.gpkg``. Its layer is named after it.
    overwrite
        Whether to replace an existing file. A file with any other layer or table is never replaced.
    progress
        Whether to show a progress bar, on a terminal or in a notebook.
    """
    array, name = open_array(map, holds="classes")
    if holds_object_ids(array):
        array, legend = convert_to_ids(array, name), None
    else:
        array = open_map(map)
        legend = Legend.from_attrs(array.attrs)
    grid = Grid.from_xarray(array)
    nodata, pixel_areas = array.attrs.get("nodata", NO_CODE), PixelAreas.from_grid(grid)
    codes = rechunk_spatially(array.data, TILE_SIZE, TILE_SIZE)
    job = compute_job_token(path, [codes], "vector")
    with create_geopackage(path, overwrite=overwrite, job=job) as layer:
        (blocks,) = compute_blocks(
            [codes], get_tile_directory(layer.path), f"Computing {layer.path.name}", progress
        )
        strips = _iterate_strips(blocks, f"Writing {layer.path.name}", progress)
        for outlines in _batch_outlines(_trace_outlines(strips, nodata, pixel_areas)):
            layer.append(_build_features(outlines, grid, legend, pixel_areas.unit), "Polygon")
        if layer.feature_count == 0:
            warn_of_no_data(path)
            layer.append(_build_features(_NO_OUTLINES, grid, legend, pixel_areas.unit), "Polygon")


def trace_objects(ids: xr.DataArray) -> "GeoDataFrame":
    """Return the outline of each object in `ids` from `convert_to_ids`, indexed by its id.

    An object in several pieces is one multipolygon.
    """
    import geopandas
    import shapely

    grid = Grid.from_xarray(ids)
    # Lazy ids are computed in one pass, so their strips wait in compressed form.
    strip_height = max(_STRIP_PIXELS // grid.shape[1], 1)
    blocks = rechunk_spatially(ids.data, strip_height, -1).to_delayed().ravel()
    compressed = dask.compute(*map(dask.delayed(CompressedTile.from_array), blocks))
    strips = (strip.to_array() for strip in compressed)
    parts = _trace_outlines(strips, ids.attrs["nodata"], PixelAreas.from_grid(grid))
    outlines = _Outlines.concatenate([_NO_OUTLINES, *parts])

    order = outlines.codes.argsort(kind="stable")
    polygons = _convert_to_map_coordinates(outlines.polygons[order], grid)
    unique_ids, starts, counts = np.unique(
        outlines.codes[order], return_index=True, return_counts=True
    )
    geometries = polygons[starts]
    for index in np.flatnonzero(counts > 1):
        pieces = polygons[starts[index] : starts[index] + counts[index]]
        geometries[index] = shapely.multipolygons(pieces)
    crs = grid.crs.to_wkt() if grid.crs else None
    features = geopandas.GeoDataFrame(index=unique_ids, geometry=geometries, crs=crs)
    return features.rename_axis(OBJECT_ID)


def _iterate_strips(blocks: SavedBlocks, description: str, progress: bool) -> Iterator[np.ndarray]:
    """Yield the computed map from top to bottom, in strips of whole rows."""
    tiles, column_count = list(blocks.iterate_windows()), blocks.array.numblocks[1]
    height, width = blocks.array.shape
    strip_height = max(_STRIP_PIXELS // width, 1)
    with create_progress_bar(description, height, enabled=progress) as bar:
        for start in range(0, len(tiles), column_count):
            row_of_tiles = tiles[start : start + column_count]
            rows = np.hstack([load_block(file, window) for window, file in row_of_tiles])
            for top in range(0, len(rows), strip_height):
                strip = rows[top : top + strip_height]
                yield strip
                bar.update(len(strip))


def _batch_outlines(parts: Iterable[_Outlines]) -> Iterator[_Outlines]:
    """Join `parts` into larger batches, since each append to a GeoPackage has a fixed cost."""
    import shapely

    batch, vertex_count = [], 0
    for part in parts:
        batch.append(part)
        vertex_count += shapely.count_coordinates(part.polygons)
        if vertex_count >= _BATCH_VERTICES:
            yield _Outlines.concatenate(batch)
            batch, vertex_count = [], 0
    if batch:
        yield _Outlines.concatenate(batch)


def _build_features(
    outlines: _Outlines, grid: Grid, legend: Legend | None, unit: str
) -> "GeoDataFrame":
    """Return the rows to write. Without a `legend`, the codes are object ids."""
    import geopandas

    polygons = _convert_to_map_coordinates(outlines.polygons, grid)
    if legend is None:
        columns: dict[str, Any] = {OBJECT_ID: outlines.codes.astype(np.int64)}
    else:
        columns = build_class_columns(outlines.codes, legend)
    if legend is not None and legend.codes:
        colors = dict(zip(legend.codes, legend.colors, strict=True))
        columns["class_color"] = columns["class_code"].map(colors).astype("string")
    columns[f"area_{unit}"] = outlines.areas
    crs = grid.crs.to_wkt() if grid.crs else None
    return geopandas.GeoDataFrame(columns, geometry=polygons, crs=crs)


def _convert_to_map_coordinates(polygons: np.ndarray, grid: Grid) -> np.ndarray:
    import shapely

    transform = grid.transform
    if transform is None:
        return polygons
    return shapely.transform(polygons, lambda xy: np.column_stack(transform @ xy.T))


def _trace_outlines(
    strips: Iterable[np.ndarray], nodata: int, pixel_areas: PixelAreas
) -> Iterator[_Outlines]:
    """Yield, after each strip, the outlines of the patches that have ended in it.

    A patch is open while it reaches the last row so far. Open patches are numbered from 0 after
    each strip. At first the only one is the nodata that pads the map.
    """
    height, width = pixel_areas.shape
    top, last_row = 0, np.full(width + 2, nodata)
    last_row_ids, open_areas = np.zeros(width + 2, int), np.zeros(1)
    open_vertices: dict[int, list[np.ndarray]] = {}
    for strip in strips:
        bottom = top + len(strip)
        block = _pad_strip(strip, last_row, nodata, is_last=bottom == height)
        patch_ids, codes, continued_ids = _continue_patches(block, last_row_ids, len(open_areas))
        strip_areas = pixel_areas.compute_window(slice(top, bottom), slice(None))
        strip_ids = patch_ids[1 : len(strip) + 1, 1:-1]
        areas = np.bincount(strip_ids.ravel(), strip_areas.ravel(), len(codes))
        areas += np.bincount(continued_ids, open_areas, len(codes))

        open_patches, last_row_ids = np.unique(patch_ids[-1], return_inverse=True)
        open_ids = np.full(len(codes), -1)
        open_ids[open_patches] = np.arange(len(open_patches))
        buffered = [(continued_ids[old_id], arrays) for old_id, arrays in open_vertices.items()]
        owners, vertices = _find_vertices(block, patch_ids, nodata, top)
        open_vertices, owners, vertices = _partition_vertices(buffered, owners, vertices, open_ids)
        del buffered  # a large patch's vertices would otherwise be held twice
        if len(owners):
            ended = np.flatnonzero(np.bincount(owners))
            yield _Outlines(_build_polygons(owners, vertices), codes[ended], areas[ended])
        top, last_row, open_areas = bottom, block[-1], areas[open_patches]


def _pad_strip(strip: np.ndarray, last_row: np.ndarray, nodata: int, is_last: bool) -> np.ndarray:
    """Return the strip below the previous one's last row, with nodata around the map's edges."""
    strip = strip.astype(np.promote_types(strip.dtype, np.min_scalar_type(nodata)), copy=False)
    block = np.pad(strip, ((1, 1 if is_last else 0), (1, 1)), constant_values=nodata)
    block[0] = last_row
    return block


def _continue_patches(
    block: np.ndarray, first_row_ids: np.ndarray, open_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pixel's patch id, each patch's code, and the new id of each open patch.

    Pieces that are separate within `block` are one patch if an earlier strip has joined them.
    """
    piece_ids, pieces = label_patches(block)
    patch_count, patch_ids = find_components(
        len(pieces) + open_count, piece_ids[0], len(pieces) + first_row_ids
    )
    codes = np.empty(patch_count, block.dtype)
    codes[patch_ids[: len(pieces)]] = pieces.codes
    return patch_ids.take(piece_ids), codes, patch_ids[len(pieces) :]


def _find_vertices(
    block: np.ndarray, patch_ids: np.ndarray, nodata: int, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the outline vertices at the corners between a block's pixels, after their patch ids.

    There is a vertex where an outline turns, and also where three patches meet, so that neighbours
    share their vertices and stay gap-free in any projection.
    """
    is_vertical_edge, is_horizontal_edge = block[:, :-1] != block[:, 1:], block[:-1] != block[1:]
    has_edge = {
        _NORTH: is_vertical_edge[:-1],
        _EAST: is_horizontal_edge[:, 1:],
        _SOUTH: is_vertical_edge[1:],
        _WEST: is_horizontal_edge[:, :-1],
    }
    is_vertex = (has_edge[_NORTH] | has_edge[_SOUTH]) & (has_edge[_EAST] | has_edge[_WEST])
    rows, columns = np.divmod(np.flatnonzero(is_vertex), is_vertex.shape[1])
    edges = [has_edge[direction][rows, columns] for direction in _DIRECTIONS]

    owner_parts, vertex_parts = [], []
    for direction, (row_offset, column_offset) in enumerate(_LEFT_PIXEL_OFFSETS):
        has_data = block[rows + row_offset, columns + column_offset] != nodata
        selected = np.flatnonzero(edges[direction] & has_data)
        # The incoming edge is the nearest one anticlockwise from the outgoing edge.
        quarter_turns = np.select(
            [edges[direction - 1][selected], edges[direction - 2][selected]], [1, 2], default=3
        )
        vertices = np.empty(len(selected), _VERTEX_DTYPE)
        vertices["row"], vertices["column"] = rows[selected] + top, columns[selected]
        vertices["incoming"] = (direction - quarter_turns + 2) % 4
        vertices["outgoing"] = direction
        owner_parts.append(
            patch_ids[rows[selected] + row_offset, columns[selected] + column_offset]
        )
        vertex_parts.append(vertices)
    return np.concatenate(owner_parts), np.concatenate(vertex_parts)


def _partition_vertices(
    buffered: list[tuple[int, list[np.ndarray]]],
    owners: np.ndarray,
    vertices: np.ndarray,
    open_ids: np.ndarray,
) -> tuple[dict[int, list[np.ndarray]], np.ndarray, np.ndarray]:
    """Return the vertices of open patches by open id, and the ended patches' ids and vertices.

    `buffered` pairs patch ids with vertices from earlier strips. `open_ids` is -1 for a patch that
    has ended.
    """
    is_open = open_ids[owners] >= 0
    ended_owners, ended_vertices = [owners[~is_open]], [vertices[~is_open]]
    open_vertices = defaultdict(list)
    for patch_id, arrays in buffered:
        if open_ids[patch_id] >= 0:
            open_vertices[open_ids[patch_id]].extend(arrays)
        else:
            ended_vertices.extend(arrays)
            ended_owners.append(np.full(sum(map(len, arrays)), patch_id, owners.dtype))

    order = np.flatnonzero(is_open)[owners[is_open].argsort()]
    patch_ids, starts = np.unique(owners[order], return_index=True)
    for patch_id, indexes in zip(patch_ids, np.split(order, starts)[1:], strict=True):
        # Indexing copies, so a long patch does not keep the other patches' vertices in memory.
        open_vertices[open_ids[patch_id]].append(vertices[indexes])
    return open_vertices, np.concatenate(ended_owners), np.concatenate(ended_vertices)


def _build_polygons(owners: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Return one polygon for each distinct patch id in `owners`, in ascending order."""
    import shapely

    order = np.lexsort((_pack_keys(vertices["row"], vertices["column"]), owners))
    owners, vertices = owners[order], vertices[order]
    path, ring_firsts, ring_offsets = _extract_rings(_link_vertices(owners, vertices))
    coordinates = np.column_stack([vertices["column"], vertices["row"]])[path].astype(np.float64)
    # A patch's first vertex is its upper left corner, so its first ring is the exterior.
    polygon_offsets = np.flatnonzero(np.diff(owners[ring_firsts], prepend=-1, append=-1))
    offsets = ring_offsets, polygon_offsets
    return shapely.from_ragged_array(shapely.GeometryType.POLYGON, coordinates, offsets)


def _link_vertices(owners: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Return the index of each vertex's successor, for vertices sorted by patch, row and column."""
    row_major_keys = _pack_keys(vertices["row"], vertices["column"])
    column_major_keys = _pack_keys(vertices["column"], vertices["row"])
    # Edges of one direction never overlap, so their sorted starts and ends pair up.
    successors = np.empty(len(vertices), np.int32)
    for direction in _DIRECTIONS:
        keys = row_major_keys if direction in (_EAST, _WEST) else column_major_keys
        starts = np.flatnonzero(vertices["outgoing"] == direction)
        ends = np.flatnonzero(vertices["incoming"] == direction)
        successors[starts[keys[starts].argsort()]] = ends[keys[ends].argsort()]
    # Where a patch touches itself at a corner, a valid polygon has two rings that meet there.
    repeated = np.flatnonzero((np.diff(row_major_keys) == 0) & (np.diff(owners) == 0))
    successors[repeated], successors[repeated + 1] = successors[repeated + 1], successors[repeated]
    return successors


def _pack_keys(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort like the pairs of int32 `major` and `minor`."""
    return major.astype(np.int64) << 32 | minor


def _extract_rings(successors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a permutation's closed cycles end to end, each one's lowest index, and its offset."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order

    count = len(successors)
    _, ring_ids = find_components(count, np.arange(count), successors)
    ring_firsts = np.sort(np.unique(ring_ids, return_index=True)[1])
    # With each ring's last vertex redirected to the next ring, one traversal visits all rings.
    redirected = np.arange(count)
    redirected[ring_firsts] = np.roll(ring_firsts, -1)
    graph = csr_array(
        (np.ones(count), redirected[successors], np.arange(count + 1)), (count, count)
    )
    path = breadth_first_order(graph, 0, return_predecessors=False)

    ring_sizes = np.bincount(ring_ids)[ring_ids[ring_firsts]]
    closed_path = np.insert(path, ring_sizes.cumsum(), ring_firsts)
    return closed_path, ring_firsts, np.append(0, (ring_sizes + 1).cumsum())
