import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from skimage.measure import label
from skimage.segmentation import slic

import geohsi
from geohsi import GeohsiError
from geohsi.segmentation import stitching
from tests.helpers import (
    make_field_scene,
    make_pixels,
    make_raster,
    make_seasonal_cube,
    make_striped_scene,
)


def compute_purity(ids, classes):
    """Return the fraction of pixels that have the most frequent class of their object."""
    counts = pd.DataFrame({"id": np.ravel(ids), "code": np.ravel(classes)}).value_counts()
    return counts.groupby("id").max().sum() / counts.sum()


def assert_connected_and_consecutive(ids):
    assert label(ids, connectivity=1).max() == ids.max() == len(np.unique(ids[ids > 0]))


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(stitching, "_MIN_TILE_SIDE", 35)
    monkeypatch.setattr(stitching, "_MAX_TILE_SIDE", 35)


@pytest.mark.parametrize("size", [1, 12, 100])
@pytest.mark.parametrize("noise", [0, 200])
def test_objects_are_connected_and_have_about_the_requested_size(size, noise):
    scene, _ = make_field_scene(size=24, noise=noise)
    ids = scene.hsi.segment_objects(size).to_numpy()
    assert_connected_and_consecutive(ids)
    assert ids.min() == 1
    assert 0.7 * size < ids.size / ids.max() < 1.4 * size


def test_a_constant_scene_gives_objects_of_the_requested_size():
    ids = make_raster(np.ones((2, 60, 90), "f4")).hsi.segment_objects(50).to_numpy()
    assert np.bincount(ids.ravel()).max() < 200
    assert 75 < ids.max() < 150


def test_fields_of_the_requested_size_stay_separate():
    scene, classes = make_field_scene(size=12, noise=20)
    assert compute_purity(scene.hsi.segment_objects(144), classes) == 1


@pytest.mark.parametrize("slope", [0, 1])
def test_objects_follow_an_edge_that_only_the_heights_show(slope):
    scene, labels = make_striped_scene()
    scene["lidar"] = scene.lidar + slope * xr.DataArray(np.arange(21), dims="y")
    assert compute_purity(scene.hsi.segment_objects(40), labels) == 1


def test_objects_of_a_series_follow_its_seasons_and_not_its_gaps():
    cube = make_seasonal_cube(shape=(18, 28))
    cube[5:12, :, :7] = np.nan
    cube[..., 0, 0] = np.nan
    ids = cube.sits.segment_objects(60).to_numpy()
    assert np.array_equal(ids == 0, cube.isnull().all(["time", "band"]))
    assert set(ids[:, :14].flat).isdisjoint(ids[:, 14:].flat)
    assert (ids[6] == ids[7]).mean() > 0.5
    assert np.array_equal(cube.chunk(time=7, y=5, x=11).sits.segment_objects(60), ids)


@pytest.mark.parametrize("date_count", [1, 2])
def test_a_series_of_few_dates_and_one_index_is_segmented(date_count):
    cube = make_seasonal_cube(cloud=0).isel(time=[12, 26][:date_count]).sel(band="nir")
    ids = cube.sits.segment_objects(20).to_numpy()
    assert set(ids[:, :7].flat).isdisjoint(ids[:, 7:].flat)


def test_any_chunking_gives_the_same_ids(small_tiles):
    scene, _ = make_striped_scene(n_bands=5, shape=(70, 150))
    expected = scene.hsi.segment_objects(20).compute()
    xr.testing.assert_identical(scene.chunk(band=2, y=64, x=67).hsi.segment_objects(20), expected)


def test_tiles_leave_no_seams(request):
    scene, _ = make_field_scene(noise=300)
    whole = scene.hsi.segment_objects(16)
    request.getfixturevalue("small_tiles")
    tiled = scene.hsi.segment_objects(16)
    assert (whole.data.numblocks, tiled.data.numblocks) == ((1, 1), (3, 3))
    assert np.array_equal(label(tiled.to_numpy()), label(whole.to_numpy()))


def test_objects_stay_connected_where_tiles_disagree(small_tiles):
    def segment_randomly(tile, window):
        return np.random.default_rng(window[0].start + window[1].start).integers(3, size=tile.shape)

    image = make_raster(np.zeros((50, 80), "f4")).chunk().data
    assert_connected_and_consecutive(
        stitching.segment_in_tiles(segment_randomly, image, 2).compute()
    )


def test_only_pixels_without_spectra_have_no_object():
    scene = make_striped_scene()[0].compute()
    scene.spectra[3] = np.nan
    scene.spectra[:, 4:9, 10:] = np.nan
    scene.lidar[:, 12:] = np.nan
    for lidar in (scene.lidar, scene.lidar * np.nan):
        ids = scene.assign(lidar=lidar).hsi.segment_objects(20)
        assert np.array_equal(ids == 0, scene.spectra[0].isnull())


def test_bad_bands_are_ignored():
    scene, _ = make_field_scene()
    scene = scene.assign_coords(good_band=("band", np.arange(8) > 0))
    expected = scene.isel(band=slice(1, None)).hsi.segment_objects(30)
    assert np.array_equal(scene.hsi.segment_objects(30), expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (7, 1)])
def test_a_scene_smaller_than_an_object_is_one_object(shape):
    scene = geohsi.open_scene(
        make_raster(make_pixels((3, *shape))), lidar=make_raster(make_pixels(shape))
    )
    assert (scene.hsi.segment_objects(1000) == 1).all()


def test_invalid_input_is_refused():
    scene, _ = make_striped_scene()
    for size in (0, 2.5, 10_001):
        with pytest.raises(GeohsiError, match="size must be"):
            scene.hsi.segment_objects(size)
    with pytest.raises(GeohsiError, match="No pixel has a value"):
        (scene * np.nan).hsi.segment_objects()
    table = make_seasonal_cube().isel(y=0, drop=True).rename(x="sample")
    with pytest.raises(GeohsiError, match="got a table"):
        table.sits.segment_objects()


def test_objects_keep_more_labels_of_muufl_than_slic(data):
    arrays = np.load(data / "muufl.npz")
    spectra, truth = arrays["spectra"], arrays["truth"]
    ids = make_raster(spectra).hsi.segment_objects(100).to_numpy()
    rival = slic(spectra[::8], 1.3 * ids.max(), 0.3, channel_axis=0)
    assert rival.max() >= ids.max()
    is_labelled = truth > 0
    purities = [compute_purity(one[is_labelled], truth[is_labelled]) for one in (ids, rival)]
    assert purities[0] > purities[1] + 0.01


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene, labels = make_striped_scene()
    geohsi.write_geotiff(scene.spectra, "casi.tif")
    geohsi.write_geotiff(scene.lidar, "chm.tif")
    scene = geohsi.open_scene("casi.tif", lidar="chm.tif")
    model = scene.hsi.fit(labels, network="discriminant", progress=False)
    monkeypatch.setattr(geohsi, "load_model", lambda path: model)
    monkeypatch.setattr(geohsi, "open_series", lambda path: make_seasonal_cube())
    page = Path(__file__).parents[2] / "docs/objects.md"
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        exec(compile(block, page.name, "exec"), names)
    plt.close("all")
    assert set(names["table"].class_name) == {"water", "road", "roof"}
    assert names["trees"].height.between(9, 12).all()
    assert all(Path(name).exists() for name in ("objects.gpkg", "objects.tif", "trees.gpkg"))
