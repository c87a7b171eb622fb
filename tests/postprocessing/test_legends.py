"""A legend survives the operations that leave the codes unchanged, and no others."""

import numpy as np
import pytest
import rasterio
import xarray as xr

import geohsi
from geohsi.labels.samples import LabelledPixels
from tests.helpers import make_seasonal_cube, make_striped_scene

NAMES = ["water", "road", "roof"]


def write_and_read_attrs(array, directory):
    """Write both formats. Return the class names, the GeoTIFF's nodata and the store's nodata."""
    geohsi.write_geotiff(array, directory / "a.tif")
    geohsi.write_zarr(array, directory / "a.zarr")
    (store,) = xr.open_zarr(directory / "a.zarr", consolidated=False, decode_coords="all").values()
    with rasterio.open(directory / "a.tif") as file:
        np.testing.assert_array_equal(file.read(1), array.transpose("y", "x"))
        names = [name for tag, name in file.tags(1).items() if tag[6:].isdecimal()]
        assert sorted(names) == sorted(store.attrs.get("class_names", []))
        return store.attrs.get("class_names"), file.nodata, store.attrs.get("nodata")


@pytest.mark.parametrize(
    "operation",
    [
        lambda a: a[3:, 5:],
        lambda a: a.chunk(7).compute().T,
        lambda a: xr.Dataset({"cover": a}).cover.copy(),
        lambda a: a.rio.clip_box(500_002, 4_099_990, 500_050, 4_100_000),
    ],
)
def test_slicing_and_loading_keep_the_legend(operation, tmp_path):
    assert write_and_read_attrs(operation(make_striped_scene()[1]), tmp_path) == (NAMES, 0, 0)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    "operation",
    [
        lambda a: (a == 40).astype("uint8"),
        lambda a: (a == 40) * 10,
        lambda a: a - 10,
        lambda a: np.minimum(a, 40),
        lambda a: (xr.Dataset({"cover": a}) * 4).cover,
    ],
)
def test_arithmetic_drops_the_class_names_and_nodata(operation, is_lazy, tmp_path):
    labels = make_striped_scene()[1]
    array = operation(labels.chunk(9) if is_lazy else labels)
    assert write_and_read_attrs(array, tmp_path) == (None, None, None)
    assert not set(NAMES) & {t.get_text() for t in geohsi.plot_map(array).get_legend().get_texts()}


def test_with_legend_restores_a_masked_or_recoded_map(tmp_path):
    scene, labels = make_striped_scene()
    masked = geohsi.with_legend(labels.chunk(9).where(labels != 40), labels)
    assert write_and_read_attrs(masked, tmp_path) == (NAMES, 0, 0)
    assert geohsi.open_labels(tmp_path / "a.tif", like=scene).identical(
        labels.where(labels != 40, 0)
    )
    roads = geohsi.with_legend(labels == 40, {0: "other", 1: "road"})
    assert write_and_read_attrs(roads, tmp_path / "roads") == (["other", "road"], 255, 255)
    with pytest.raises(geohsi.GeohsiError, match="holds 9, 39, 299"):
        geohsi.with_legend(labels - 1, labels)
    with pytest.raises(geohsi.GeohsiError, match="a map with a legend"):
        geohsi.with_legend(labels, labels + 0)


def test_masked_labels_keep_their_names_and_recoded_labels_do_not():
    scene, labels = make_striped_scene()
    for masked in (labels.where(labels.y > labels.y[9]), labels * (labels.y > labels.y[9])):
        assert LabelledPixels.from_scene(masked, scene).legend.names == tuple(NAMES)
    for recoded in (labels - 10, 10 + 30 * (labels == 300)):
        assert LabelledPixels.from_scene(recoded, scene).legend.names is None


def test_a_computed_map_is_not_matched_to_labels_with_other_codes():
    scene, labels = make_striped_scene()
    renumbered = geohsi.open_labels(labels, like=scene, classes=NAMES[::-1])
    masked = labels.where(labels.y > labels.y[9])
    assert geohsi.assess(masked, labels).overall_accuracy == 1
    with pytest.raises(geohsi.GeohsiError, match="with_legend"):
        geohsi.assess(masked, renumbered)
    assert geohsi.assess(geohsi.with_legend(masked, labels), renumbered).overall_accuracy == 1


def test_spellings_of_a_name_are_one_class_in_a_table():
    table = make_seasonal_cube(shape=(5, 1)).isel(x=0, drop=True).rename(y="sample")
    labelled = LabelledPixels.from_scene(
        ["Rye", "rye ", "Winter_wheat", "winter  wheat", "RYE"], table
    )
    assert labelled.codes.tolist() == [1, 1, 2, 2, 1]


def test_with_legend_overrides_colors():
    labels = make_striped_scene()[1]
    cover = geohsi.with_legend(labels, colors={"road": "navy"})
    assert cover.equals(labels)
    assert cover.class_colors == [labels.class_colors[0], "#000080", labels.class_colors[2]]
