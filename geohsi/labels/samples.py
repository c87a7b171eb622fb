"""Labels in sparse form, as a list of labelled pixels, for training and assessment."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from ..core.legend import (
    ClassNameIndex,
    Legend,
    get_label_nodata,
    has_class,
    normalize_class_name,
    validate_class_codes,
)
from ..core.values import get_quantity
from ..grid import Grid, align_to_grid
from ..grid.resample import ValueKind
from ..grid.tiling import select_pixels
from .points import NO_STRATUM, get_stratum_area_fractions, parse_flags
from .recoding import get_valid_legend

XarrayObject = xr.DataArray | xr.Dataset

_SINGLE_CLASS_LEGEND = Legend.from_codes([1])
_VALUE_STRATUM_COUNT = 8


@dataclass(frozen=True)
class LabelledPixels:
    """The labelled pixels of one or more scenes. A table counts as a scene with one column.

    Attributes
    ----------
    scene_indexes, rows, columns : ndarray of shape (sample_count,)
        The scene index and the position of each pixel.
    codes : ndarray of shape (sample_count,)
        The class code of each pixel. For continuous targets, every code is 1.
    legend
        The classes in `codes`.
    values : ndarray of shape (sample_count,) or None
        The continuous targets, if any.
    quantity
        The name of `values`.
    is_suggested : ndarray of shape (sample_count,)
        Whether `suggest_labels` selected each pixel. Such pixels are a biased sample. By default
        none is.
    design_strata : ndarray of shape (sample_count,)
        The stratum from which `sample_validation_points` drew each pixel, as the map's class code,
        or `NO_STRATUM` (-1). ``points.get_stratum_area_fractions(labels)`` gives their weights.
    """

    scene_indexes: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    codes: np.ndarray
    legend: Legend
    values: np.ndarray | None = None
    quantity: str | None = None
    is_suggested: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    design_strata: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def __post_init__(self) -> None:
        if len(self.is_suggested) == 0:
            object.__setattr__(self, "is_suggested", np.zeros(len(self), bool))
        if len(self.design_strata) == 0:
            object.__setattr__(self, "design_strata", np.full(len(self), NO_STRATUM))

    @classmethod
    def from_scene(cls, labels: xr.DataArray, like: XarrayObject) -> Self:
        """Return the labelled pixels, or samples, of `like`. Having none is an error."""
        return cls.from_scenes([labels], [like])

    @classmethod
    def from_scenes(cls, labels: Sequence[xr.DataArray], scenes: Sequence[XarrayObject]) -> Self:
        """Return the labelled pixels of several scenes, of which at least one must have some."""
        parts = [
            cls.from_scene_or_empty(array, scene)
            for array, scene in zip(labels, scenes, strict=True)
        ]
        if not any(map(len, parts)):
            raise build_no_labels_error(labels)
        return cls.concatenate(parts)

    @classmethod
    def concatenate(cls, parts: Sequence["LabelledPixels"]) -> Self:
        """Concatenate the labelled pixels of each scene under a merged legend."""
        legend, merged_codes = merge_legends([part.legend for part in parts])
        codes = [
            lookup[part.class_indexes] for part, lookup in zip(parts, merged_codes, strict=True)
        ]
        samples = cls(
            scene_indexes=np.repeat(np.arange(len(parts)), [len(part) for part in parts]),
            rows=np.concatenate([part.rows for part in parts]),
            columns=np.concatenate([part.columns for part in parts]),
            codes=np.concatenate(codes),
            legend=legend,
            is_suggested=np.concatenate([part.is_suggested for part in parts]),
            design_strata=np.concatenate([part.design_strata for part in parts]),
        )
        continuous_parts = [part for part in parts if part.values is not None]
        if not continuous_parts:
            return samples
        values = np.concatenate([part.targets for part in continuous_parts])
        if len(values) < len(samples):
            raise GeohsiError("Some scenes are labelled with classes, and others with values.")
        quantities = {part.quantity for part in continuous_parts}
        quantity = quantities.pop() if len(quantities) == 1 else "value"
        return replace(samples, values=values, quantity=quantity)

    @classmethod
    def from_scene_or_empty(cls, labels: xr.DataArray, like: XarrayObject) -> Self:
        """Return the labelled pixels, or samples, of `like`. The result may be empty."""
        quantity = get_quantity(labels)
        if "sample" in like.dims:
            labels = _align_to_table(labels, like)
            raster, nodata = labels.to_numpy()[:, None], get_label_nodata(labels)
        else:
            raster, nodata = resample_labels(labels, Grid.from_xarray(like))
        rows, columns, targets = _find_labelled_pixels(
            raster, nodata if quantity is None else np.nan
        )
        if quantity is None:
            present_codes = validate_class_codes(targets, "The label array")
            legend = get_valid_legend(labels, present_codes).select_codes(present_codes)
            codes, values = targets.astype(np.int64), None
        else:
            legend = _SINGLE_CLASS_LEGEND
            codes, values = np.ones_like(rows), targets.astype(np.float32)
        selection = _read_selection(labels, like, rows, columns)
        return cls(np.zeros_like(rows), rows, columns, codes, legend, values, quantity, *selection)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: np.ndarray) -> Self:
        """Return a subset of the pixels, with a legend of only their classes."""
        codes = self.codes[index]
        return replace(
            self,
            scene_indexes=self.scene_indexes[index],
            rows=self.rows[index],
            columns=self.columns[index],
            codes=codes,
            legend=self.legend.select_codes(np.unique(codes)),
            values=None if self.values is None else self.values[index],
            is_suggested=self.is_suggested[index],
            design_strata=self.design_strata[index],
        )

    @property
    def targets(self) -> np.ndarray:
        """The target of each pixel: its value, or else its class code."""
        return self.codes if self.values is None else self.values

    @property
    def class_indexes(self) -> np.ndarray:
        """The index of each pixel's class in the legend."""
        return np.searchsorted(self.legend.codes, self.codes)

    @property
    def strata(self) -> np.ndarray:
        """The stratum of each pixel: its class index, or the quantile bin of its value."""
        if self.values is None:
            return self.class_indexes
        edges = np.quantile(self.values, np.arange(1, _VALUE_STRATUM_COUNT) / _VALUE_STRATUM_COUNT)
        # A value that equals an edge, such as a frequent 0, gets a bin of its own.
        bins = edges.searchsorted(self.values) + edges.searchsorted(self.values, "right")
        return np.unique(bins, return_inverse=True)[1]

    @property
    def has_adjacent_label(self) -> np.ndarray:
        """Whether any of each pixel's eight neighbours is labelled."""
        return self._has_neighbour(self, radius=1, rank=2)  # the nearest is the pixel itself

    def find_near(self, others: "LabelledPixels", radius: int) -> np.ndarray:
        """Return whether each pixel has one of `others` within `radius` rows and columns."""
        return self._has_neighbour(others, radius, rank=1)

    def sample_indexes(self, max_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return up to `max_count` shuffled indexes, undersampling the largest classes first."""
        order = rng.permutation(len(self))
        if len(self) <= max_count:
            return order
        shuffled_codes = self.codes[order]
        ranks = pd.Series(shuffled_codes).groupby(shuffled_codes).cumcount().to_numpy()
        return order[np.sort(np.argsort(ranks, kind="stable")[:max_count])]

    def select_scene(self, index: int) -> Self:
        """Return the pixels of one scene. `scenes` must be sorted."""
        start, stop = self.scene_indexes.searchsorted([index, index + 1])
        return self[np.arange(start, stop)]

    def select_trainable(self, has_data: np.ndarray) -> Self:
        """Return the pixels under the mask `has_data`, checking that they suffice for training."""
        usable = self[has_data]
        distinct_count = len(np.unique(usable.targets))
        counts = f"({len(usable):,} of {len(self):,} labelled pixels have data)"
        if usable.values is not None and distinct_count == 1:
            raise GeohsiError(
                f"Training needs varying values, but all are {usable.values[0]:g} {counts}."
            )
        if distinct_count < 2:
            raise GeohsiError(
                f"Training needs two {'classes' if usable.values is None else 'values'}, but the "
                f"labels that lie on data have {distinct_count} {counts}."
            )
        titles = self.legend.display_names_by_code
        if lost := [title for code, title in titles.items() if code not in usable.legend.codes]:
            message = f"All labels of {format_list(lost)} lie on nodata, so the model lacks them."
            warnings.warn(message, GeohsiWarning, stacklevel=4)
        return usable

    def _has_neighbour(self, others: "LabelledPixels", radius: int, rank: int) -> np.ndarray:
        """Return whether the `rank`-th nearest of `others` is in the scene within `radius`."""
        from scipy.spatial import KDTree

        def get_points(samples: LabelledPixels) -> np.ndarray:
            # The first axis puts different scenes more than `radius` apart.
            return np.column_stack(
                [samples.scene_indexes * (radius + 1), samples.rows, samples.columns]
            )

        tree = KDTree(get_points(others), balanced_tree=False)
        distances, _ = tree.query(
            get_points(self), [rank], p=np.inf, distance_upper_bound=radius + 0.5
        )
        return np.isfinite(distances[:, 0])


def build_no_labels_error(labels: Sequence[object]) -> GeohsiError:
    """Return the error for `labels` that are all empty, with the reason from `open_labels`."""
    reason = getattr(labels[0], "attrs", {}).get("why_empty", "") if labels else ""
    scenes = "any scene" if len(labels) > 1 else "the scene"
    return GeohsiError(f"The labels mark no pixel of {scenes}. {reason}".strip())


def check_label_array(labels: object) -> xr.DataArray:
    """Return `labels` transposed to (y, x), after checking that it has those dimensions."""
    expected = "Labels must be a DataArray (y, x), as geohsi.open_labels returns"
    if not isinstance(labels, xr.DataArray):
        raise GeohsiError(f"{expected}, not {type(labels).__name__}.")
    if set(labels.dims) != {"y", "x"}:
        raise GeohsiError(f"{expected}, not one with the dimensions ({format_list(labels.dims)}).")
    return labels.transpose("y", "x")


def merge_legends(legends: Sequence[Legend]) -> tuple[Legend, list[np.ndarray]]:
    """Merge legends.

    If all have names, classes are matched by name, and each keeps its first code unless another
    class has it. Otherwise they are matched by code.

    Returns
    -------
    legend : Legend
        The merged legend.
    merged_codes : list of ndarray
        For each of `legends`, the code of each of its classes in the merged legend.
    """
    match_by_name = len(legends) > 1 and all(legend.names or not legend.codes for legend in legends)
    names: dict[int, str] = {}
    colors: dict[int, str] = {}
    lookup, merged_codes = ClassNameIndex(), []
    for legend in legends:
        codes, used_colors = [], set(colors.values())
        for code, title, color in zip(
            legend.codes, legend.display_names, legend.colors, strict=True
        ):
            if match_by_name:
                code = lookup.add_name(title, code)
            if legend.names and normalize_class_name(
                names.setdefault(code, title)
            ) != normalize_class_name(title):
                raise GeohsiError(
                    f"Code {code} is {names[code]!r} in some labels and {title!r} in others, and "
                    "yet others have no names to match by. Name their classes with ",
                    Argument("classes"),
                    ".",
                )
            colors.setdefault(code, "" if color in used_colors else color)  # "" gets a default
            codes.append(code)
        merged_codes.append(np.array(codes, np.int64))
    return Legend.from_codes(colors.keys(), names, colors), merged_codes


def resample_labels(labels: xr.DataArray, grid: Grid) -> tuple[np.ndarray | da.Array, float]:
    """Return labels or values resampled to `grid`, possibly lazily, and their nodata."""
    labels = check_label_array(labels)
    is_continuous = get_quantity(labels) is not None
    nodata = np.nan if is_continuous else get_label_nodata(labels)
    label_grid = Grid.from_xarray(labels)
    if label_grid == grid and label_grid.parent == grid.parent:
        return labels.data, nodata
    values = da.asarray(labels.data, name=False)
    values = values.astype(np.promote_types(labels.dtype, np.float32))[None]
    if label_grid.resolution_key != grid.resolution_key:  # nodata must not win the majority vote
        values = da.where(values == nodata, np.nan, values).astype(values.dtype)
    method: ValueKind = "heights" if is_continuous else "classes"
    return align_to_grid(values, label_grid, grid, name="The label array", value_kind=method)[
        0
    ], nodata


def _read_selection(
    labels: xr.DataArray, like: XarrayObject, rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `is_suggested` and `design_strata` for some pixels of `like`."""

    def read_pixels(codes: xr.DataArray) -> np.ndarray:
        """Return the codes at the pixels, resampled like the labels, with 0 for none."""
        codes = codes.drop_attrs(deep=False).broadcast_like(labels)
        if "sample" in like.dims:
            values = codes.to_numpy()[rows]
        else:
            raster, _ = resample_labels(codes, Grid.from_xarray(like))
            values = select_pixels(raster, rows, columns).compute()
        return np.nan_to_num(values).astype(np.int64)

    is_suggested, strata = np.zeros(len(rows), bool), np.full(len(rows), NO_STRATUM)
    if "suggested" in labels.coords:
        flags = labels["suggested"]
        if flags.dims == ("sample",):  # `extract` copies the points' column, as a file stored it
            flags = flags.copy(data=parse_flags(flags.to_numpy()))
        is_suggested = read_pixels(flags.astype(np.uint8)) > 0
    if get_stratum_area_fractions(labels):
        strata = read_pixels(labels["stratum"].astype(np.float64) - NO_STRATUM) + NO_STRATUM
    return is_suggested, strata


def _find_labelled_pixels(raster: np.ndarray | da.Array, nodata: float) -> tuple[np.ndarray, ...]:
    """Return the rows, columns and targets of the labelled pixels, in row-major order."""
    if not isinstance(raster, da.Array):
        return _find_in_block(raster, nodata, 0, 0)
    row_offsets, column_offsets = (np.cumsum([0, *sizes]) for sizes in raster.chunks)
    tasks = [
        dask.delayed(_find_in_block)(block, nodata, row_offsets[i], column_offsets[j])
        for (i, j), block in np.ndenumerate(raster.to_delayed())
    ]
    rows, columns, targets = map(np.concatenate, zip(*dask.compute(*tasks), strict=True))
    order = np.lexsort([columns, rows])
    return rows[order], columns[order], targets[order]


def _find_in_block(
    block: np.ndarray, nodata: float, row_offset: int, column_offset: int
) -> tuple[np.ndarray, ...]:
    """Return the rows, columns and targets of the labelled pixels in one block."""
    rows, columns = np.divmod(np.flatnonzero(has_class(block, nodata)), block.shape[1])
    return rows + row_offset, columns + column_offset, block[rows, columns]


def _align_to_table(labels: object, table: XarrayObject) -> xr.DataArray:
    """Return a code or value for each sample. Names are numbered from 1 in sorted order."""
    if not isinstance(labels, xr.DataArray):
        labels = xr.DataArray(np.ravel(np.asarray(labels)), dims="sample")
    if labels.dims != ("sample",):
        raise GeohsiError(
            f"A table's labels must have the dimension sample, not ({format_list(labels.dims)})."
        )
    is_continuous = get_quantity(labels) is not None
    table_index, label_index = table.indexes.get("sample"), labels.indexes.get("sample")
    if table_index is not None and label_index is not None and not table_index.equals(label_index):
        if not label_index.is_unique:
            duplicates = label_index[label_index.duplicated()]
            raise GeohsiError(f"The labels have duplicate samples: {format_list(duplicates)}.")
        if labels.dtype.kind in "iu" and labels.rio.nodata is None and not is_continuous:
            labels = _declare_zero_as_class(labels)
        labels = labels.reindex(sample=table_index)
    if len(labels) != table.sizes["sample"]:
        raise GeohsiError(f"There are {len(labels)} labels for {table.sizes['sample']} samples.")

    if is_continuous:
        return labels
    if labels.dtype.kind in "iufb":
        return _declare_zero_as_class(labels) if labels.rio.nodata is None else labels
    texts = labels.to_series().astype("string").str.strip().fillna("")
    spellings = set(texts)
    names = ClassNameIndex.from_spellings(spellings)
    legend = Legend.from_codes(names.names_by_code, names.names_by_code)
    codes = texts.map({spelling: names.get_code(spelling, 0) for spelling in spellings})
    return legend.build_array(codes.to_numpy(legend.dtype), ["sample"], labels.coords)


def _declare_zero_as_class(labels: xr.DataArray) -> xr.DataArray:
    """Return float labels whose legend lists all their codes, since a table has no background."""
    values = labels.to_numpy().astype(np.float64)
    present_codes = validate_class_codes(values[np.isfinite(values)], "The label array")
    legend = get_valid_legend(labels, present_codes).select_codes(present_codes)
    return labels.copy(data=values).drop_attrs(deep=False).assign_attrs(legend.to_attrs())
