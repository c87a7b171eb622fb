import numpy as np
import pandas as pd
import pytest
import xarray as xr

import geohsi
from geohsi import GeohsiError, GeohsiWarning

WAVELENGTHS = [450.5, 550.5, 850.5, 1650.5]
VALUES = np.array([[0.04, 0.09, 0.45, 0.25], [0.03, 0.06, 0.39, 0.18], [0.1, 0.15, 0.28, 0.39]])
NAMES = ["lawn", "oak", "sand"]
CLASSES = ["vegetation", "vegetation", "soil"]
FRAME = pd.DataFrame(VALUES.T, pd.Index(WAVELENGTHS, name="wavelength"), NAMES)
BY_COLUMN = FRAME.to_csv()
BY_ROW = FRAME.T.rename_axis("name").to_csv()
BODY = BY_COLUMN.partition("\n")[2]
SIDECAR = (
    "spectra names,level_2,level_1\nlawn,grass,vegetation\noak,tree,vegetation\nsand,soil,soil\n"
)


@pytest.fixture
def open_csv(tmp_path):
    def open_text(text, **options):
        (tmp_path / "library.csv").write_text(text, options.get("encoding", "utf-8"))
        return geohsi.open_library(tmp_path / "library.csv", **options)

    return open_text


def write_envi_library(directory, sidecar=None, **overrides):
    entries = {
        "samples": 4,
        "lines": 3,
        "bands": 1,
        "file type": "ENVI Spectral Library",
        "data type": 2,
        "byte order": 1,
        "reflectance scale factor": 10000,
        "wavelength units": "Micrometers",
        "wavelength": "{0.4505, 0.5505, 0.8505, 1.6505}",
        "fwhm": "{0.006, 0.006, 0.01, 0.012}",
        "spectra names": "{lawn,\n oak, sand}",
    } | overrides
    lines = [f"{key} = {value}\n" for key, value in entries.items()]
    (directory / "library.hdr").write_text("".join(["ENVI\n", *lines]))
    (VALUES * 10000).round().astype(">i2").tofile(directory / "library.sli")
    if sidecar:
        (directory / "library.csv").write_text(sidecar)
    return directory / "library.sli"


def assert_library_equal(library, labels):
    assert library.dims == ("spectrum", "band")
    np.testing.assert_allclose(library, VALUES, rtol=1e-6)
    np.testing.assert_allclose(library.wavelength, WAVELENGTHS)
    assert library.label.to_numpy().tolist() == labels


@pytest.mark.parametrize("suffix", [".sli", ".hdr"])
def test_envi_library_has_its_scale_wavelengths_and_widths(tmp_path, suffix):
    library = geohsi.open_library(write_envi_library(tmp_path).with_suffix(suffix))
    assert_library_equal(library, NAMES)
    np.testing.assert_allclose(library.fwhm, [6, 6, 10, 12])


def test_envi_library_has_its_bad_bands_and_nodata(tmp_path):
    path = write_envi_library(tmp_path, bbl="{1, 1, 0, 1}", **{"data ignore value": 900})
    library = geohsi.open_library(path)
    assert library.good_band.to_numpy().tolist() == [True, True, False, True]
    assert np.argwhere(np.isnan(library.to_numpy())).tolist() == [[0, 1]]


def test_column_chooses_among_the_classes_of_the_sidecar(tmp_path):
    path = write_envi_library(tmp_path, SIDECAR)
    assert_library_equal(geohsi.open_library(path), CLASSES)
    assert_library_equal(geohsi.open_library(path, column="Level 2"), ["grass", "tree", "soil"])
    with pytest.raises(GeohsiError, match="level_2, level_1"):
        geohsi.open_library(path, column="level_3")


def test_sidecar_rows_are_matched_by_name(tmp_path):
    sidecar = "class;Name\nsoil;Sand\nwater;lake\nvegetation;oak\nvegetation;lawn\n"
    assert_library_equal(geohsi.open_library(write_envi_library(tmp_path, sidecar)), CLASSES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sidecar": "name,class\nlawn,a\nsand,b\n"}, "no row for oak"),
        ({"sidecar": "name,class\nlawn,a\noak,a\noak,b\nsand,b\n"}, "different rows for oak"),
        ({"spectra names": "{a, b}"}, "2 spectra names for 3"),
        ({"wavelength": "{0.4, 0.5}"}, "4 bands, but 2 wavelength"),
        ({"lines": 4}, "truncated"),
        ({"bands": 3, "lines": 1}, "not a spectral library"),
    ],
)
def test_inconsistent_envi_library_is_refused(tmp_path, options, message):
    with pytest.raises(GeohsiError, match=message):
        geohsi.open_library(write_envi_library(tmp_path, **options))


def test_open_scene_refuses_a_library(tmp_path):
    with pytest.raises(GeohsiError, match="open_library"):
        geohsi.open_scene(write_envi_library(tmp_path))


CSV_VARIANTS = {
    "columns": BY_COLUMN,
    "rows": BY_ROW,
    "decimal commas": BY_COLUMN.replace(",", ";").replace(".", ","),
    "rows with decimal commas": BY_ROW.replace(",", ";").replace(".", ","),
    "micrometres": FRAME.rename(lambda nm: nm / 1000).rename_axis("Wavelength (µm)").to_csv(),
    "wavenumbers": FRAME.rename(lambda nm: 1e7 / nm).rename_axis("Wavenumber").to_csv(),
    "percentages": FRAME.map("{:.0%}".format).to_csv(),
    "unnamed wavelengths": FRAME.rename_axis(None).to_csv(),
    "data frame index": FRAME.reset_index().to_csv(),
    "headings from R": FRAME.T.add_prefix("X").to_csv(),
    "headings with units": FRAME.T.add_suffix(" nm").assign(lat=[52.1, 52.2, 52.3]).to_csv(),
    "preamble": "Wavelength,350,2500,1\nScans,10,10,10\nUser,a,b,c\n[Data]\n" + BY_COLUMN,
    "row of units": "Wavelength,lawn,oak,sand\nnm,-,-,-\n" + BODY,
    "remarks": FRAME.assign(notes=["noisy", "", "", ""]).to_csv() + "end\n",
    "mean of the bands": BY_COLUMN + "Mean,0.2,0.17,0.23\n",
    "empty first column": "".join(f",{line}\n" for line in BY_COLUMN.splitlines()),
    "repeated wavelengths": FRAME.assign(wl=WAVELENGTHS)[["lawn", "wl", "oak", "sand"]].to_csv(),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_library(open_csv, variant):
    assert_library_equal(open_csv(CSV_VARIANTS[variant]), NAMES)


@pytest.mark.parametrize(
    "text",
    [
        "wavelength,lawn,oak,sand\nclass,vegetation,vegetation,soil\n" + BODY,
        "Class,vegetation,vegetation,soil\nwavelength,lawn,oak,sand\n" + BODY,
        "wavelength,vegetation,vegetation,soil\n" + BODY,
        FRAME.T.assign(date="2024-06-01", kind=CLASSES).to_csv(),
        FRAME.T.assign(label=["vegetation", "Vegetation.", "soil"]).to_csv(),
    ],
    ids=["row below", "row above", "equal names", "repeating text", "spellings"],
)
def test_classes_are_found_in_a_csv(open_csv, text):
    assert_library_equal(open_csv(text), CLASSES)


@pytest.mark.parametrize("transpose", [False, True])
def test_mean_of_the_spectra_is_skipped(open_csv, transpose):
    frame = FRAME.assign(Mean=FRAME.mean(axis=1).round(4))
    with pytest.warns(GeohsiWarning, match="summary"):
        assert_library_equal(open_csv((frame.T if transpose else frame).to_csv()), NAMES)


def test_widths_and_bad_bands_are_not_spectra(open_csv):
    library = open_csv(FRAME.assign(FWHM=8, bbl=[1, 1, 1, 0], band=[3, 9, 40, 99]).to_csv())
    assert_library_equal(library, NAMES)
    assert library.fwhm.to_numpy().tolist() == pytest.approx([8] * 4)
    assert library.good_band.to_numpy().tolist() == [True, True, True, False]


def test_band_numbers_are_not_wavelengths(open_csv):
    frame = FRAME.set_axis(pd.Index([1, 2, 3, 4], name="band"))
    for text in (frame.to_csv(), frame.T.add_prefix("band_").to_csv()):
        library = open_csv(text)
        assert "wavelength" not in library.coords
        np.testing.assert_allclose(library, VALUES, rtol=1e-6)


def test_missing_value_markers_become_nan(open_csv):
    text = BY_COLUMN.replace("0.04", "-1.23e34").replace("0.09", "").replace("0.45", "-9999")
    assert np.isnan(open_csv(text)[0]).to_numpy().tolist() == [True, True, True, False]


def test_scale_and_encoding_are_applied(open_csv):
    text = (FRAME * 100).rename(columns={"oak": "chêne"}).to_csv()
    assert_library_equal(open_csv(text, scale=0.01, encoding="cp1252"), ["lawn", "chêne", "sand"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BODY, "no header"),
        (BY_COLUMN.replace("0.06", "#DIV/0!"), "Line 3 .* column 'oak' is not a number"),
        (BY_COLUMN.replace("450.5", ""), "Line 2 .* no wavelength"),
        (BY_ROW.replace("450.5", ""), "Column 2 .* not a wavelength"),
        (FRAME.reset_index().melt("wavelength").to_csv(index=False), "several times"),
        (FRAME.assign(wl=[1, 2, 3, 4]).to_csv(), "different wavelengths"),
        (FRAME.T.assign(label=["a", "", "b"]).to_csv(), "Line 3 .* no label"),
        (FRAME.T.assign(site=list("aab"), kind=list("cdd")).to_csv(), "site, kind.*column="),
        ("wavelength;a\n450;1.234\n550;2.345\n", "ambiguous.*decimal="),
    ],
    ids=lambda value: value[:16],
)
def test_ambiguous_csv_is_refused_with_the_cause(open_csv, text, message):
    with pytest.raises(GeohsiError, match=message):
        open_csv(text)


def test_open_scene_takes_wavelengths_and_widths():
    cube = xr.DataArray(np.ones((4, 2, 3)), {"wl": ("band", [1, 2, 3, 4])}, ("band", "y", "x"))
    scene = geohsi.open_scene(cube, wavelengths=np.divide(WAVELENGTHS, 1000), fwhm=9)
    np.testing.assert_allclose(scene.wavelength, WAVELENGTHS)
    assert scene.fwhm.to_numpy().tolist() == [9] * 4
    with pytest.raises(GeohsiError, match=r"wavelengths has 3 values, but .* 4 bands"):
        geohsi.open_scene(cube, wavelengths=WAVELENGTHS[:3])
    with pytest.raises(GeohsiError, match="over 0, not nan"):
        geohsi.open_scene(cube, wavelengths=[1, 2, 3, np.nan])


def test_band_widths_are_read_and_written(tmp_path):
    image = {"file type": "ENVI Standard", "samples": 3, "lines": 1, "bands": 4}
    scene = geohsi.open_scene(write_envi_library(tmp_path, **image))
    geohsi.write_geotiff(scene.spectra, tmp_path / "scene.tif")
    for source in (scene, tmp_path / "scene.tif"):
        np.testing.assert_allclose(geohsi.open_scene(source).fwhm, [6, 6, 10, 12])
