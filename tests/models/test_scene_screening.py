"""A model adapts to a scene that differs from its training data, or rejects it up front."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from sklearn.linear_model import LogisticRegression

import geohsi
from geohsi.datasets import open_indian_pines
from tests.helpers import make_raster, make_striped_scene

BAND_PERMUTATION = np.random.default_rng(0).permutation(24)


@pytest.fixture(scope="module")
def pines():
    """Indian Pines without band coordinates, so that only its values reveal a mismatch."""
    scene, labels = open_indian_pines()
    scene = scene.compute().drop_vars(["wavelength", "band"], errors="ignore")
    west = {"x": slice(70)}
    return scene, scene.isel(west).hsi.fit(labels.isel(west), network=LogisticRegression(tol=0.1))


@pytest.mark.parametrize(
    "transform",
    [
        lambda scene: scene.isel(band=BAND_PERMUTATION),
        lambda scene: scene.isel(band=BAND_PERMUTATION).drop_vars("wavelength"),
        lambda scene: scene.assign_coords(wavelength=scene.wavelength + 0.4),
        lambda scene: xr.concat(
            [scene.isel(band=[0]).assign_coords(wavelength=("band", [350.0])), scene],
            "band",
            "minimal",
        ),
    ],
)
def test_bands_are_matched_by_wavelength_or_number(trained, transform):
    scene, _, model = trained
    xr.testing.assert_equal(
        *(source.hsi.probabilities(model) for source in (transform(scene), scene))
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        *[
            (lambda scene, gain=gain: scene * gain, "another scale")
            for gain in (1e-4, 0.1, 0.3, 2, 10, 1e4)
        ],
        (lambda scene: scene + 1500, "another scale"),
        (lambda scene: scene / 40 - 24, "another scale"),
        (lambda scene: scene.isel(band=slice(None, None, -1)), "another order"),
        (lambda scene: scene.isel(band=np.random.default_rng(0).permutation(200)), "another order"),
        (lambda scene: scene.isel(band=slice(None, None, -1)) * 10, "reversed order"),
        (lambda scene: scene.roll(band=100), "another order"),
        (lambda scene: scene.where(scene.band < 35, 0), "lacks 165"),
        (lambda scene: scene.isel(band=slice(199)), "200 bands"),
    ],
)
def test_mismatched_scale_or_band_order_is_rejected(pines, transform, message):
    scene, model = pines
    with pytest.raises(geohsi.GeohsiError, match=message):
        transform(scene.isel(x=slice(70, None))).hsi.classify(model)


def test_check_false_skips_the_scale_check_in_prediction(pines):
    scene, model = pines
    assert (scene * 10).hsi.classify(model, check=False).all()


def test_check_false_skips_the_scale_check_in_fitting():
    scene, labels = make_striped_scene(lidar=False)
    pairs = [(scene, labels), (scene * 10, labels)]
    with pytest.raises(geohsi.GeohsiError, match="another scale"):
        geohsi.fit(pairs, network="discriminant")
    assert geohsi.fit(pairs, network="discriminant", check=False).legend.codes == (10, 40, 300)


@pytest.fixture(scope="module")
def pines_probabilities(pines):
    scene, model = pines
    return scene.hsi.probabilities(model).compute()


@pytest.mark.filterwarnings("ignore:About .* is unlike every label")
@pytest.mark.parametrize(
    ("gain", "offset"),
    [(0.5, 0), (0.01, 0), (0.7, 2000), (0, 9000)],
    ids=["shadow", "lake", "haze", "cloud"],
)
@pytest.mark.parametrize("fraction", [0.2, 0.75])
def test_anomalous_region_affects_no_other_pixel_under_any_chunking(
    pines, pines_probabilities, gain, offset, fraction
):
    scene, model = pines
    is_clear = scene.y > fraction * 145
    changed = scene.where(is_clear, scene * gain + offset)
    untiled = changed.chunk(y=-1, x=-1).hsi.probabilities(model).compute()
    tiled = changed.chunk(y=64, x=64).hsi.probabilities(model).compute()
    xr.testing.assert_allclose(untiled, tiled, atol=1e-5)
    expected = pines_probabilities.isel(y=is_clear)
    xr.testing.assert_allclose(untiled.isel(y=is_clear), expected, atol=1e-5)


def test_scene_of_only_water_is_classified_with_a_novelty_warning(pines):
    scene, model = pines
    water = xr.DataArray(np.geomspace(1500, 20, 200), dims="band") * scene / scene.mean(["y", "x"])
    with pytest.warns(geohsi.GeohsiWarning, match="About 100% of the scene is unlike every"):
        assert water.hsi.classify(model).all()


def test_screening_a_large_scene_reads_few_chunks(trained):
    scene, _, model = trained
    chunk_reads = []

    def read_chunk(_, values):
        chunk_reads.append(values.shape)
        return np.tile(values, (1, 7, 5))[:, :128, :128]

    large_scene = xr.Dataset()
    for name, array in scene.compute().items():
        empty = da.empty((len(array), 6400, 6400), chunks=(-1, 128, 128), dtype="f4")
        read_values = partial(read_chunk, values=array.values)
        large_scene[name] = array.dims, empty.map_blocks(read_values, meta=array.values)
    large_scene.hsi.classify(model)
    assert 0 < len(chunk_reads) <= 8


@pytest.fixture(scope="module")
def classified_pines():
    scene, labels = open_indian_pines()
    scene = scene.compute()
    model = scene.hsi.fit(labels, network="discriminant")
    return scene, labels, model, scene.hsi.classify(model).compute()


@pytest.mark.parametrize(
    "transform",
    [
        lambda scene, is_bad: scene.where(~is_bad),
        lambda scene, is_bad: scene.where(~is_bad, 0),
        lambda scene, is_bad: scene.where(~is_bad).drop_vars("wavelength"),
        lambda scene, is_bad: (
            scene.where(~is_bad).drop_vars("wavelength").isel(band=slice(None, None, -1))
        ),
        lambda scene, is_bad: scene.where(~is_bad, scene * 9).assign_coords(
            good_band=~is_bad.variable
        ),
        lambda scene, is_bad: scene.isel(band=~is_bad),
    ],
)
def test_bad_bands_are_interpolated_with_a_warning_up_to_a_limit(classified_pines, transform):
    scene, _, model, expected = classified_pines
    pattern = "band (136|65)|" + f"{scene.wavelength[135].item():g} nm"
    with pytest.warns(geohsi.GeohsiWarning, match=pattern):
        class_map = transform(scene, scene.band.isin([1, 41, 42, 136])).hsi.classify(model)
    assert (class_map == expected).mean() > 0.97
    with pytest.raises(geohsi.GeohsiError, match=r"lacks \d\d of the model's 200"):
        transform(scene, scene.band % 5 == 0).hsi.classify(model)


def test_bands_with_partial_coverage_are_interpolated_only_where_they_are_missing(classified_pines):
    scene, _, model, expected = classified_pines
    partial = scene.where((scene.band % 5 != 0) | (scene.x < 40))
    with pytest.warns(geohsi.GeohsiWarning, match="of the scene has no data in band 5"):
        class_map = partial.hsi.classify(model).compute()
    assert (class_map[:, :24] == expected[:, :24]).all()
    assert class_map.all()
    assert (class_map == expected).mean() > 0.9


def make_red_edge_scene(shift):
    """Three classes whose red edges lie 4 nm apart."""
    rng = np.random.default_rng(shift)
    wavelength = np.arange(600.0, 850, 8) + shift
    codes = np.broadcast_to(np.arange(30) // 10 + 1, (21, 30))
    edges = 715 + 4 * codes + rng.normal(0, 0.3, codes.shape)
    spectra = 0.05 + 0.4 / (1 + np.exp((edges - wavelength[:, None, None]) / 18))
    spectra += rng.normal(0, 1e-3, spectra.shape)
    return geohsi.open_scene(make_raster(spectra, wavelength=("band", wavelength))), make_raster(
        codes
    )


@pytest.mark.parametrize("shift", [1, 3, 4])
def test_shifted_wavelengths_are_resampled_in_fitting_and_prediction(shift):
    first = make_red_edge_scene(0)
    second, labels = make_red_edge_scene(shift)
    for pairs in ([first], [first, (second, labels)]):
        model = geohsi.fit(pairs, network="discriminant")
        assert geohsi.assess(second.hsi.classify(model), labels).overall_accuracy > 0.98
        assert geohsi.assess(first[0].hsi.classify(model), labels).overall_accuracy > 0.98


@pytest.mark.filterwarnings("ignore:About .* is unlike every label")
@pytest.mark.parametrize("illumination", [0.85, 1, 1.15])
def test_unseen_area_under_different_illumination_is_accepted(pines, illumination):
    scene, model = pines
    assert (scene.isel(x=slice(70, None)).chunk(y=70) * illumination).hsi.classify(model).all()
