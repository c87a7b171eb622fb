"""The memory that labels need depends on their number, and not on the scene's area."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from affine import Affine
from shapely import box

import geohsi
from geohsi.grid.run_length import RunLengthRaster
from tests.helpers import TRANSFORM, make_raster, make_striped_scene, write_tiff
from tests.labels.helpers import make_features


@pytest.mark.parametrize("chunk_pixels", [1, 40, 10**4])
def test_run_length_encoding_round_trips(chunk_pixels, monkeypatch):
    monkeypatch.setattr("geohsi.grid.run_length.MAX_IN_MEMORY_PIXELS", 0)
    monkeypatch.setattr("geohsi.grid.run_length._CHUNK_PIXELS", chunk_pixels)
    codes = np.zeros((9, 13), int)
    codes[::4] = np.random.default_rng(0).integers(3, size=(3, 13))
    pixels = np.flatnonzero(codes)
    from_pixels = RunLengthRaster.from_pixels(pixels, codes.flat[pixels], 0, codes.shape)
    np.testing.assert_array_equal(from_pixels.to_array(), codes)
    np.testing.assert_array_equal(RunLengthRaster.from_array(codes).to_array(), codes)


@pytest.mark.usefixtures("resource_limits")
@pytest.mark.parametrize("source_type", ["polygons", "raster", "finer raster"])
def test_a_large_scene_is_labelled_and_assessed_in_bounded_memory(
    source_type, tmp_path, monkeypatch
):
    monkeypatch.setattr("geohsi.models.scenes.data._REGION_COUNT", 4)
    monkeypatch.setattr("geohsi.models.estimators.FOREST_TREE_COUNT", 5)
    size, offset = 30_000, 20_480
    patch, patch_labels = make_striped_scene(4, (64, 96), lidar=False)
    spectra = da.full((4, size, size), np.nan, dtype="f4", chunks=(4, 1024, 1024))
    spectra[:, offset : offset + 64, offset : offset + 96] = patch.spectra.values
    scene = xr.Dataset({"spectra": make_raster(spectra)})
    transform = TRANSFORM @ Affine.translation(offset, offset)
    if source_type == "polygons":
        stripes = [box(left, 0, left + 32, 64) for left in (0, 32, 64)]
        source = make_features(stripes, transform, code=[10, 40, 300])
    else:
        factor = 2 if source_type == "finer raster" else 1
        codes = patch_labels.values.repeat(factor, axis=0).repeat(factor, axis=1)
        source = write_tiff(tmp_path / "a.tif", codes, transform @ Affine.scale(1 / factor))

    train, test = geohsi.split_labels(geohsi.open_labels(source, like=scene), train=0.5, buffer=0)
    assert train.chunks
    model = scene.hsi.fit(train, network="forest")
    report = geohsi.assess(scene.hsi.classify(model), test, train=train)
    assert report.overall_accuracy > 0.95
    assert report.confusion.to_numpy().sum() == pytest.approx(64 * 96 / 2, rel=0.2)
