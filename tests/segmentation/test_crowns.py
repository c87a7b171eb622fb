import numpy as np
import pytest
from affine import Affine
from scipy.ndimage import gaussian_filter
from skimage.measure import label

import geohsi
from geohsi import GeohsiError
from geohsi.segmentation import stitching
from tests.helpers import make_raster

# The row and column in metres, the radius and the height. The last two crowns touch.
TREES = np.array([(8.2, 9.4, 4, 12), (9.6, 30.1, 6, 24), (27.3, 20, 5, 18), (28, 27.7, 4, 14)])
PROFILES = {
    "cone": lambda distance: 1 - distance,
    "paraboloid": lambda distance: 1 - distance**2,
}


def place_on_grid(heights, pixel_size=1):
    return make_raster(
        heights.astype("f4"), Affine(pixel_size, 0, 500_000, 0, -pixel_size, 4_100_000)
    )


def simulate_trees(profile="paraboloid", pixel_size=1):
    """Return a canopy height model of 38 x 50 m, and the number of the top tree in each pixel."""
    rows, columns = np.mgrid[:38:pixel_size, :50:pixel_size]
    layers = [np.full(rows.shape, 1.999)]
    for row, column, radius, height in TREES:
        layers.append(height * PROFILES[profile](np.hypot(rows - row, columns - column) / radius))
    numbers = np.argmax(layers, axis=0)
    return place_on_grid(np.max(layers, axis=0) * (numbers > 0), pixel_size), numbers


def simulate_closed_canopy(shape):
    noise = np.random.default_rng(0).normal(size=shape)
    return place_on_grid(20 + 12 * gaussian_filter(noise, 1.5))


@pytest.mark.parametrize("pixel_size", [1, 0.25])
@pytest.mark.parametrize("profile", PROFILES)
def test_each_tree_is_one_crown_at_any_resolution(profile, pixel_size):
    heights, numbers = simulate_trees(profile, pixel_size)
    ids = heights.hsi.segment_crowns().to_numpy()
    assert ids.max() == len(TREES)
    assert np.array_equal(ids > 0, numbers > 0)
    for number in range(1, len(TREES) + 1):
        assert np.bincount(ids[numbers == number]).max() > 0.85 * (numbers == number).sum()


def test_a_flat_top_is_one_crown():
    heights = 12.3 * (np.hypot(*np.mgrid[-9:9, -11:11]) < 6)
    assert np.array_equal(place_on_grid(heights).hsi.segment_crowns(), heights > 0)


def test_min_height_leaves_out_low_pixels():
    heights, _ = simulate_trees()
    ids = heights.hsi.segment_crowns(15)
    assert ids.max() == 2
    assert np.array_equal(ids > 0, heights >= 15)
    assert not heights.hsi.segment_crowns(30).any()


def test_a_larger_min_distance_gives_fewer_crowns():
    heights = simulate_closed_canopy((40, 60))
    fine, coarse = (heights.hsi.segment_crowns(min_distance=one).max() for one in (2, 6))
    assert coarse < fine / 2


def test_pits_in_the_canopy_do_not_split_a_wide_crown_into_many():
    distances = np.hypot(*np.mgrid[-14:14, -16:16]) / 11
    is_pit = np.random.default_rng(0).random(distances.shape) < 0.25
    heights = (distances < 1) * (22 - 10 * distances**2 - 5 * is_pit)
    assert place_on_grid(heights).hsi.segment_crowns().max() <= 8


@pytest.mark.parametrize("elevation", [-30, 6, 800])
def test_a_surface_model_gives_the_crowns_of_its_canopy_heights(elevation):
    heights, _ = simulate_trees()
    surface = heights + elevation + 0.02 * np.arange(50)
    surface[-1, :9] = 0 if elevation > 0 else np.nan  # padding
    assert np.array_equal(surface.hsi.segment_crowns() > 0, heights > 0)


@pytest.mark.parametrize("shape", [(20, 25), (155, 170)])
def test_a_closed_canopy_is_not_taken_for_a_surface_model(shape):
    heights = simulate_closed_canopy(shape)
    assert heights.hsi.segment_crowns().all()
    assert not heights.hsi.segment_crowns(surface=True).all()


def test_the_mask_applies_after_the_ground_is_subtracted():
    heights, numbers = simulate_trees()
    ids = (heights + 40).hsi.segment_crowns(mask=heights.copy(data=numbers != 2))
    assert np.array_equal(ids, numbers == 2)


def test_tiles_and_chunks_leave_no_seams(monkeypatch):
    heights = simulate_closed_canopy((90, 130))
    expected = heights.hsi.segment_crowns(surface=False).to_numpy()
    monkeypatch.setattr(stitching, "_MAX_TILE_SIDE", 45)
    ids = heights.chunk(y=70, x=61).hsi.segment_crowns(surface=False)
    assert ids.data.numblocks == (2, 3)
    assert np.array_equal(label(ids.to_numpy()), label(expected))


def test_the_heights_are_the_chosen_lidar_layer():
    heights, _ = simulate_trees()
    spectra = place_on_grid(np.ones((3, *heights.shape)))
    scene = geohsi.open_scene(spectra, lidar=[heights * 0, heights])
    assert np.array_equal(scene.hsi.segment_crowns(layer=1), heights.hsi.segment_crowns())
    with pytest.raises(GeohsiError, match="layer must be an index below 2"):
        scene.hsi.segment_crowns(layer=2)
    with pytest.raises(GeohsiError, match="3 bands and no LiDAR"):
        scene.drop_vars("lidar").hsi.segment_crowns()


@pytest.mark.parametrize(
    ("name", "value"),
    [("min_height", np.nan), ("min_height", "2"), ("min_distance", 0), ("min_distance", 41)],
)
def test_invalid_lengths_are_refused(name, value):
    with pytest.raises(GeohsiError, match=f"{name} must be"):
        simulate_trees()[0].hsi.segment_crowns(**{name: value})
