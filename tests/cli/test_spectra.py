"""`index`, `match` and `unmix`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import geohsi
from tests.helpers import write_tiff

WAVELENGTHS = [480, 560, 660, 850]
ENDMEMBERS = np.float32([[0.04, 0.09, 0.05, 0.5], [0.15, 0.2, 0.25, 0.3]])
GRASS_FRACTION = np.float32([[0, 0.1, 0.2], [0.9, 0.95, 1]])
SCENE = "mixed.tif --wavelengths 480,560,660,850"


@pytest.fixture(autouse=True)
def spectra(tmp_path):
    """Write a scene of mixtures without wavelengths, and its library in per cent."""
    fractions = np.stack([GRASS_FRACTION, 1 - GRASS_FRACTION])
    values = np.einsum("lb,lyx->byx", ENDMEMBERS, fractions)
    write_tiff(tmp_path / "mixed.tif", values)
    library = pd.DataFrame(100 * ENDMEMBERS.T, WAVELENGTHS, ["grass", "soil"])
    library.to_csv(tmp_path / "library.csv", index_label="wavelength")
    return values


def read_bands(path):
    return geohsi.open_scene(path).spectra.to_numpy()


@pytest.mark.parametrize(
    "options",
    ["--wavelengths 480,560,660,850", "--wavelengths nm.txt", "--index-bands red=3,nir=4"],
)
def test_the_index_of_a_scene_follows_its_formula(run, spectra, options):
    Path("nm.txt").write_text("\r\n".join(map(str, WAVELENGTHS)), "utf-8-sig")
    run(f"index mixed.tif {options} --index SAVI --constants L=0.25 -o savi.tif")
    red, nir = spectra[2:]
    expected = 1.25 * (nir - red) / (nir + red + 0.25)
    np.testing.assert_allclose(read_bands("savi.tif")[0], expected, rtol=1e-5)


def test_a_file_of_wavelengths_must_hold_numbers(get_error):
    assert "library.csv cannot be read" in get_error("info mixed.tif --wavelengths library.csv")


def test_the_index_of_a_series_has_a_file_for_each_date(run, get_error, cube):
    geohsi.write_zarr(cube[:2], "short.zarr")
    assert "Name a directory" in get_error("index short.zarr --index NDVI -o ndvi.tif")
    run("index short.zarr --index NDVI -o ndvi")
    actual = [read_bands(path)[0] for path in sorted(Path("ndvi").glob("*.tif"))]
    np.testing.assert_allclose(actual, cube[:2].sits.compute_index("NDVI"), rtol=1e-6)


def test_match_finds_the_dominant_class_within_the_angle(run):
    run(f"match {SCENE} --library library.csv --library-scale 0.01 --max-angle 0.1 -o matched")
    labels = geohsi.open_labels("matched/label.tif", like=geohsi.open_scene("mixed.tif"))
    names = dict(zip(labels.class_codes, labels.class_names, strict=True))
    actual = [names.get(code) for code in labels.to_numpy().ravel().tolist()]
    assert actual == ["soil", "soil", None, "grass", "grass", "grass"]


def test_unmix_recovers_the_fractions(run, get_error):
    line = f"unmix {SCENE} --library library.csv -o unmixed"
    assert "--library-scale" in get_error(line)
    run(f"{line} --library-scale 0.01")
    np.testing.assert_allclose(read_bands("unmixed/fraction.tif")[0], GRASS_FRACTION, atol=1e-3)
