"""Classifying a scene with a trained network."""

import numpy as np
import pytest
import xarray as xr

import geohsi
from tests.helpers import make_striped_scene, predict_by_window


@pytest.fixture(
    scope="module",
    params=[
        ("listnet", "fast", 40, True, (13, 15)),
        ("listnet", "fast", 6, False, (2, 30)),
        ("listnet", "reference", 24, True, (14, 4)),
        ("cnn3d", "fast", 12, False, (5, 12)),
        ("cnn3d", "reference", 50, False, (7, 6)),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}-{case[2]}",
)
def predicted(request):
    """A scene, a network that is trained on it for one epoch, and its probabilities."""
    network, recipe, band_count, lidar, shape = request.param
    scene, labels = make_striped_scene(band_count, shape, lidar)
    model = scene.hsi.fit(labels, network=network, recipe=recipe, epochs=1, progress=False)
    return scene, model, scene.hsi.probabilities(model).compute()


def test_dense_inference_equals_window_inference(predicted):
    scene, model, dense = predicted
    np.testing.assert_allclose(dense, predict_by_window(scene, model), atol=1e-5)


def test_saved_model_gives_identical_probabilities(predicted, tmp_path):
    scene, model, expected = predicted
    model.save(tmp_path / "model.safetensors")
    loaded = geohsi.load_model(tmp_path / "model.safetensors")
    xr.testing.assert_identical(scene.hsi.probabilities(loaded).compute(), expected)


@pytest.mark.parametrize(("chunks", "tile_side"), [(3, 256), ((21, 7), 8), (-1, 13)])
def test_probabilities_are_independent_of_chunks_and_tiles(trained, chunks, tile_side, monkeypatch):
    scene, _, model = trained
    expected = scene.hsi.probabilities(model).compute()
    monkeypatch.setattr("geohsi.models.scenes.inference.TILE_SIDE", tile_side)
    rechunked = geohsi.open_scene(scene, chunks=chunks).chunk(band=5).transpose("x", "band", ...)
    xr.testing.assert_allclose(rechunked.hsi.probabilities(model), expected, atol=1e-5)


def test_class_map_is_lazy_and_keeps_the_grid_and_the_legend(trained):
    scene, labels, model = trained
    class_map = scene.hsi.classify(model)
    assert class_map.chunks
    assert (class_map.dims, class_map.dtype, class_map.rio.nodata) == (("y", "x"), np.uint16, 0)
    assert (class_map.rio.crs, class_map.rio.transform()) == (scene.rio.crs, scene.rio.transform())
    assert class_map.attrs["class_names"] == ["water", "road", "roof"]
    assert set(np.unique(class_map)) == {10, 40, 300}
    assert geohsi.assess(class_map, labels).overall_accuracy > 0.7  # after only 40 steps


def test_cropping_commutes_with_prediction_away_from_the_edge(trained):
    scene, _, model = trained
    inner = scene.isel(x=slice(8, 25)).hsi.probabilities(model).isel(x=slice(5, -5))
    xr.testing.assert_allclose(inner, scene.hsi.probabilities(model).sel(x=inner.x), atol=1e-5)


def test_missing_pixels_are_nodata_in_the_output_and_zero_in_windows(trained):
    scene, _, model = trained
    scene = scene.isel(y=slice(12)).compute()
    scene.spectra[3:, 4, 5] = scene.lidar[0, 10, 20] = np.nan
    scene.spectra[:, :, :2] = np.nan
    is_missing = (scene.spectra.isnull().any("band") | scene.lidar.isnull().any("layer")).to_numpy()
    np.testing.assert_array_equal(scene.hsi.classify(model) == 0, is_missing)
    dense = scene.hsi.probabilities(model).to_numpy()
    assert np.isnan(dense[:, is_missing]).all()
    np.testing.assert_allclose(
        dense[:, ~is_missing], predict_by_window(scene, model)[:, ~is_missing], atol=1e-5
    )
    assert (scene.isel(x=[0, 1]).hsi.classify(model) == 0).all()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda scene: scene.isel(band=slice(3, None)), "21 bands.* lacks 3 of the model's 24"),
        (
            lambda scene: scene.assign_coords(wavelength=scene.wavelength + 90),
            "lacks 4 .*: 400 nm, 421.739 nm",
        ),
        (lambda scene: scene.drop_vars("lidar"), "1 LiDAR layer.*has 0"),
        (
            lambda scene: scene.assign_coords(good_band=scene.band > 3),
            "marked bad: band 1 .400 nm., band 2",
        ),
        (lambda scene: scene.assign(spectra=scene.spectra / 10_000), "another scale"),
        (lambda scene: scene.assign(spectra=scene.spectra * 100), "another scale"),
        (
            lambda scene: scene.assign(
                spectra=(scene.spectra / 100).where(scene.x > scene.x[0], -999)
            ),
            "another scale",
        ),
        (lambda scene: scene.assign(lidar=scene.lidar + 1500), "LiDAR has values near 1500"),
    ],
)
def test_incompatible_scene_is_rejected_before_any_file_is_written(
    trained, transform, message, tmp_path
):
    scene, _, model = trained
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.write_geotiff(transform(scene).hsi.classify(model), tmp_path / "maps" / "cover.tif")
    assert not list(tmp_path.iterdir())


def test_accelerator_matches_the_cpu(trained, accelerator):
    scene, labels, _ = trained
    for network in ("listnet", "cnn3d"):
        model = scene.hsi.fit(labels, network=network, epochs=2, device=accelerator)
        on_accelerator, on_cpu = (
            scene.hsi.probabilities(model, device=device) for device in (accelerator, "cpu")
        )
        xr.testing.assert_allclose(on_accelerator, on_cpu, atol=1e-4)
