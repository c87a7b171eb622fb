"""Reading ENVI regions of interest that were exported as text."""

import re
import warnings
from dataclasses import dataclass, field

import numpy as np

from ..core.errors import GeohsiError, GeohsiWarning, wrap_read_errors
from ..core.legend import ClassNameIndex, format_hex_color
from ..grid import Grid
from ..grid.scanline import PixelRuns, Shape
from ..io.raster import Raster

_HEADER_LINE = re.compile(
    r";?\s*(roi name|roi rgb value|roi npts|file dimension)\s*:(.*)", re.IGNORECASE
)
_FIELD_SEPARATOR = re.compile(r"[\s,;]+")


@dataclass
class _Region:
    """A region as it is parsed. Its points are (column, row), counted from 1."""

    name: str
    color: str = ""
    declared_count: int | None = None
    points: list[tuple[int, int]] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether it has as many points as its header declares."""
        return self.declared_count is None or len(self.points) >= self.declared_count


def is_roi_text(text: str) -> bool:
    """Return whether `text` is an ENVI ROI export, as opposed to a CSV."""
    return "roi name" in text.lower()


def read_roi(text: str, path: str, grid: Grid) -> Raster:
    """Rasterise the regions on `grid`, with codes from 1 in the order of the file."""
    regions = _parse_regions(text, path, grid.shape)
    _check_regions(regions, path, grid.shape)
    names = ClassNameIndex()
    colors: dict[int, str] = {}
    region_codes = np.array([names.add_name(region.name) for region in regions])
    for region in regions:
        colors.setdefault(names.get_code(region.name), region.color)

    points = np.reshape([point for region in regions for point in region.points], (-1, 2)) - 1
    owners = np.arange(len(regions)).repeat([len(region.points) for region in regions])
    all_codes = np.arange(region_codes.max() + 1, dtype=np.min_scalar_type(region_codes.max()))
    runs = PixelRuns.from_points(points, owners, grid.shape)
    codes, conflict_count = runs.rasterize_codes(region_codes, all_codes, 0, grid.shape)
    if conflict_count:
        message = f"{path}: {conflict_count:,} pixels lie in two classes and are left unlabelled."
        warnings.warn(message, GeohsiWarning, stacklevel=4)
    return Raster(
        path,
        codes.to_array()[None],
        grid,
        nodata=0,
        class_names=names.names_by_code,
        class_colors=colors,
    )


def _parse_regions(text: str, path: str, shape: Shape) -> list[_Region]:
    """Parse regions whose headers either precede their own points or all come first."""
    regions: list[_Region] = []
    x_index, y_index = 1, 2
    current = 0  # the region that receives the next point
    for line_number, line in enumerate(map(str.strip, text.splitlines()), 1):
        fields = _FIELD_SEPARATOR.split(line.strip(";, \t").lower())
        with wrap_read_errors(f"Line {line_number} of {path}", IndexError):
            if header := _HEADER_LINE.match(line):
                _apply_header(header[1].lower(), header[2].strip(), regions, shape)
                if regions and regions[current].points:
                    current = len(regions) - 1
            elif "x" in fields and "y" in fields:
                # ENVI 5 writes "File X, File Y, Map X, ...", and ENVI Classic "ID X Y Map X ...".
                columns = [name for name in fields if name != "file"]
                x_index, y_index = columns.index("x"), columns.index("y")
            elif regions and fields != [""] and not line.startswith(";"):
                while current < len(regions) - 1 and regions[current].is_complete:
                    current += 1
                regions[current].points.append((int(fields[x_index]), int(fields[y_index])))
    return regions


def _apply_header(key: str, value: str, regions: list[_Region], shape: Shape) -> None:
    """Start or update the last of `regions`, or check the file's dimensions against `shape`."""
    numbers = [int(number) for number in re.findall(r"\d+", value)]
    if key == "roi name":
        regions.append(_Region(value))
    elif key == "roi rgb value":
        if len(numbers) < 3 or max(numbers[:3]) > 255:
            raise ValueError(f"a colour must be three numbers from 0 to 255, not {value!r}.")
        regions[-1].color = format_hex_color(*numbers[:3])
    elif key == "roi npts":
        regions[-1].declared_count = numbers[0]
    elif (numbers[1], numbers[0]) != shape:
        raise ValueError(
            f"the regions were drawn on an image {numbers[0]} pixels wide and {numbers[1]} high, "
            f"but the scene is {shape[1]} wide and {shape[0]} high."
        )


def _check_regions(regions: list[_Region], path: str, shape: Shape) -> None:
    """Refuse a file without regions, points outside the scene, and wrong point counts."""
    if not regions:
        raise GeohsiError(f"{path} is not ENVI ROI text: it has no '; ROI name:' line.")
    height, width = shape
    for region in regions:
        for x, y in region.points:
            if not (1 <= x <= width and 1 <= y <= height):
                raise GeohsiError(
                    f"{path}: the point X={x}, Y={y} of {region.name!r} lies outside the scene, "
                    f"which is {width} pixels wide and {height} high."
                )
        if region.points and not region.declared_count:
            continue
        if len(region.points) != region.declared_count:
            raise GeohsiError(
                f"{path}: {region.name!r} has {len(region.points)} points, but its "
                f"'; ROI npts:' line gives {region.declared_count}."
            )
