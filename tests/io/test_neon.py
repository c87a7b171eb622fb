import pickle

import h5py
import numpy as np
import pytest

import geohsi
from tests.helpers import CRS, TRANSFORM, forbid_compute
from tests.io.files import VALUES, write_neon


def test_neon_opens_lazily_with_its_metadata(tmp_path):
    values = VALUES.copy()
    values[:, 3, 4] = -9999
    with forbid_compute():
        scene = geohsi.open_scene(write_neon(tmp_path / "a.h5", values), chunks=(5, 7))
    expected = np.where(values < 0, np.nan, values / 10_000)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(scene)).spectra, expected, rtol=1e-6)
    assert list(scene.wavelength) == [400, 1400, 1600, 1800, 2200]
    assert list(scene.good_band) == [True, False, True, False, True]
    assert (scene.rio.crs, scene.rio.transform()) == (CRS, TRANSFORM)


def test_missing_metadata_error_names_the_file(tmp_path):
    with h5py.File(write_neon(tmp_path / "a.h5", VALUES), "a") as file:
        del file["HARV/Reflectance/Metadata/Spectral_Data"]
    with pytest.raises(geohsi.GeohsiError, match="a.h5 cannot be read"):
        geohsi.open_scene(tmp_path / "a.h5")


def test_real_tile_matches_h5py(data):
    scene = geohsi.open_scene(path := data / "formats/neon_sjer.h5")
    with h5py.File(path) as file:
        stored = file["SJER/Reflectance/Reflectance_Data"][:].transpose(2, 0, 1)
    np.testing.assert_allclose(scene.spectra, np.where(stored == -9999, np.nan, stored / 1e4), 1e-6)
    assert (scene.rio.crs, scene.rio.bounds()) == ("EPSG:32611", (257000, 4111970, 257030, 4112000))
    assert 380 < scene.wavelength[0] < 390
