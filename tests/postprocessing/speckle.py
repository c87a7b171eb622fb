"""Generated class maps for the tests of the sieve and of polygonisation."""

import numpy as np
from scipy import ndimage

import geohsi
from tests.helpers import make_raster

NAMES = {1: "water", 2: "=road", 300: "roof"}


def make_speckled_map(seed, shape=(23, 37), noise=0.4, **grid):
    """Return regions of three classes and nodata, with a fraction `noise` of random pixels."""
    rng = np.random.default_rng(seed)
    regions = ndimage.uniform_filter(rng.random((4, *shape)), (1, 5, 5)).argmax(axis=0)
    classes = np.where(rng.random(shape) < noise, rng.integers(4, size=shape), regions)
    return geohsi.with_legend(make_raster(np.array([0, *NAMES])[classes], **grid), NAMES)


def iterate_patches(codes):
    """Yield the mask of each 4-connected patch, except those of code 0."""
    for code in np.unique(codes[codes > 0]):
        patch_ids, count = ndimage.label(codes == code)
        yield from (patch_ids == patch_id for patch_id in range(1, count + 1))
