"""Property tests over random shapes, chunkings, transforms and nodata. The examples are seeded."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st

import geohsi
from geohsi.grid import Grid
from tests.helpers import (
    TRANSFORM,
    forbid_compute,
    make_raster,
    make_seasonal_cube,
    make_striped_scene,
)

seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)
chunkings = st.fixed_dictionaries({"y": st.integers(3, 40), "x": st.integers(3, 40)})
pytestmark = pytest.mark.filterwarnings("ignore:About .* of the scene")

transforms = st.sampled_from(
    [TRANSFORM, TRANSFORM @ Affine.scale(1.5, -1), TRANSFORM @ Affine.rotation(30), None]
)


@cache
def load_base_scene():
    scene, _ = make_striped_scene(shape=(30, 30))
    return scene.compute()


@st.composite
def scenes(draw, min_side=1):
    shape = draw(st.integers(min_side, 24)), draw(st.integers(min_side, 24))
    scene = load_base_scene()
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    transform = draw(transforms)
    georeferencing = {"transform": transform} if transform else {"transform": None, "crs": None}
    layers = [array.values[:, : shape[0], : shape[1]].copy() for array in scene.values()]
    # Out-of-distribution pixels: a shadow, a lake or a cloud over the south-east.
    layers[0][:, shape[0] // 2 + 1 :, shape[1] // 3 :] *= draw(st.sampled_from([0.4, 0.01, 5, 1]))
    for layer in layers:
        missing_fraction = draw(st.sampled_from([0, 0.1, 0.9]))
        is_missing = rng.random(shape) < missing_fraction
        if missing_fraction < 0.5 and is_missing.size > 99:
            layer[0, is_missing] = np.nan
        else:
            layer[:, is_missing] = np.nan
    spectra = make_raster(layers[0], **georeferencing, wavelength=("band", scene.wavelength.values))
    return geohsi.open_scene(spectra, lidar=make_raster(layers[1], **georeferencing))


@seeded
@given(scenes(), chunkings, st.integers(6, 20))
def test_probabilities_are_independent_of_chunks_and_tiles(trained, scene, chunks, tile_side):
    _, _, model = trained
    expected = scene.compute().hsi.probabilities(model, check=False).compute()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("geohsi.models.scenes.inference.TILE_SIDE", tile_side)
        patch.setattr("geohsi.spectral.scene._MIN_CHUNK_PIXELS", 1)
        actual = scene.chunk(chunks).assign_coords(scene.coords).hsi.probabilities(model)
    xr.testing.assert_allclose(actual, expected, atol=1e-5)


@seeded
@given(scenes())
def test_dense_inference_equals_window_inference(trained, scene):
    _, _, model = trained
    windows = model.features(scene).hsi.windows(model.window).isel(y=-1)
    with torch.no_grad():
        expected = model.network(*(torch.tensor(w.values) for w in windows.values())).softmax(1)
    has_data = (
        scene.isel(y=-1).notnull().any(["band", "layer"]).to_dataarray().all("variable").values
    )
    actual = scene.hsi.probabilities(model).values[:, -1].T
    np.testing.assert_allclose(actual, np.where(has_data[:, None], expected, np.nan), atol=1e-5)


@seeded
@given(scenes(min_side=16), st.integers(0, 4), st.integers(0, 4))
def test_cropping_commutes_with_prediction_away_from_the_edge(trained, scene, top, left):
    _, _, model = trained
    crop = {"y": slice(top, None), "x": slice(left, None)}
    inner = (..., slice(5, None), slice(5, None))
    expected = scene.hsi.probabilities(model, check=False).isel(crop)
    actual = scene.isel(crop).hsi.probabilities(model)
    xr.testing.assert_allclose(actual[inner], expected[inner], atol=1e-5)


@seeded
@given(st.integers(1, 80), st.integers(1, 80), st.sampled_from([1, 3, 7, 11]), st.floats(0, 1))
def test_smoothing_is_independent_of_chunks_and_tiles(height, width, size, gap_fraction):
    rng = np.random.default_rng(height)
    values = rng.dirichlet([0.3] * 4, (height, width)).astype("f4")
    values[rng.random((height, width)) < gap_fraction] = np.nan
    probabilities = make_raster(np.moveaxis(values, 2, 0)).rename(band="label")
    expected = geohsi.smooth(probabilities.chunk(-1), size).compute()
    with pytest.MonkeyPatch.context() as patch, forbid_compute():
        patch.setattr("geohsi.postprocessing.smoothing._MIN_CHUNK_SIZE", 1)
        patch.setattr("geohsi.postprocessing.smoothing._TILE_SIZE", 9)
        actual = geohsi.smooth(probabilities.chunk(y=13, x=17), size)
    xr.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_allclose(expected.sum("label"), np.isfinite(values[..., 0]), atol=1e-5)


@seeded
@given(scenes(), chunkings, st.booleans())
@pytest.mark.filterwarnings("ignore:.*holds no data")
def test_write_then_lazy_read_is_the_identity(scene, chunks, as_zarr):
    write = geohsi.write_zarr if as_zarr else geohsi.write_geotiff
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "a.zarr" if as_zarr else "a.tif")
        write(scene.spectra.chunk(chunks), path)
        with forbid_compute():
            reopened = geohsi.open_scene(path)
        np.testing.assert_array_equal(reopened.spectra, scene.spectra)
        assert Grid.from_xarray(reopened).transform == pytest.approx(
            Grid.from_xarray(scene).transform
        )
        assert reopened.rio.crs == scene.rio.crs


@seeded
@given(st.integers(3, 30), st.integers(1, 9), st.floats(0, 0.7), chunkings)
def test_filling_preserves_clear_values_under_any_chunking(
    date_count, width, cloud_fraction, chunks
):
    cube = make_seasonal_cube(date_count, (5, width), cloud=cloud_fraction)
    cube[1, 2, 0] = np.nan  # in one band alone
    for method in ("whittaker", "linear"):
        filled = cube.chunk(chunks | {"time": 2}).sits.reconstruct(method=method).compute()
        xr.testing.assert_equal(filled, cube.sits.reconstruct(method=method))
        xr.testing.assert_equal(filled.where(cube.notnull()), cube)
        assert (filled.notnull() == cube.notnull().any("time")).all()
    interpolated = cube.interpolate_na("time")
    xr.testing.assert_allclose(filled.where(interpolated.notnull()), interpolated, atol=1e-6)
