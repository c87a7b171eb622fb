"""Embedding, classifying and extracting time series."""

import geopandas
import numpy as np
import pytest
import shapely
import torch
from sklearn.ensemble import RandomForestClassifier

import geohsi
from tests.helpers import BANDS, CRS, forbid_compute, make_raster, make_seasonal_cube

CODES = np.broadcast_to(np.where(np.arange(14) < 7, 10, 40), (9, 14))


def stack_pixels(cube):
    return cube.stack(sample=("y", "x"), create_index=False).transpose("sample", ...)


def test_embedding_pools_the_network_output_over_clear_dates(pretrained, tmp_path):
    cube, model = pretrained
    cube = cube.copy()
    cube[:, :, 0, 0] = np.nan
    with forbid_compute():
        embedding = cube.chunk(time=3, x=5).sits.embed(model, check=False)
    assert embedding.sizes == {"feature": 128, "y": 9, "x": 14}
    assert embedding[:, 0, 0].isnull().all()
    series = cube[:, :, 4, 5].dropna("time")
    values = model.module.scale(torch.tensor(series.values))
    expected = model.network.embed(
        values[None], torch.tensor(series.time.dt.dayofyear.values)[None]
    )
    np.testing.assert_allclose(embedding[:, 4, 5], expected[0].detach(), atol=1e-5)
    np.testing.assert_allclose(
        stack_pixels(cube).sits.embed(model)[4 * 14 + 5], embedding[:, 4, 5], atol=1e-5
    )
    geohsi.write_geotiff(embedding, tmp_path / "a.tif")
    np.testing.assert_array_equal(geohsi.open_scene(tmp_path / "a.tif").spectra, embedding)


@pytest.mark.parametrize("kind", ["scratch", "pretrained", "forest"])
def test_classifier_is_accurate_and_identical_after_saving(pretrained, kind, tmp_path):
    cube, encoder = pretrained
    cube = cube.copy()
    before = cube.sits.embed(encoder).compute()
    cube[:, :, 0, 0] = np.nan
    labels = geohsi.open_labels(make_raster(CODES), like=cube, classes={10: "early", 40: "late"})
    train, test = geohsi.split_labels(labels, train=0.4, method="random")
    model = cube.sits.fit(
        train,
        network=RandomForestClassifier(20) if kind == "forest" else "bert",
        pretrained=None if kind == "scratch" else encoder,
        epochs=8,
    )
    with forbid_compute():
        class_map = cube.sits.classify(model, check=False)
    assert geohsi.assess(class_map, test).overall_accuracy > 0.85
    assert (class_map[0, 0], class_map.rio.nodata, class_map.rio.crs) == (0, 0, CRS)
    assert before.equals(pretrained[0].sits.embed(encoder))
    model.save(tmp_path / "model")
    loaded = geohsi.load_model(tmp_path / "model")
    assert cube.sits.probabilities(loaded).identical(cube.sits.probabilities(model))
    with pytest.raises(geohsi.GeohsiError, match="trained on labels"):
        cube.sits.reconstruct(model)


@pytest.mark.parametrize(
    "labels", [np.where(CODES == 10, "early", "late"), (CODES == 40).astype(int)]
)
def test_model_fitted_on_a_table_classifies_a_cube_of_other_years(labels):
    table = stack_pixels(make_seasonal_cube().sel(band=["nir", "red"]))
    model = table.sits.fit(labels.ravel(), epochs=8)
    assert geohsi.assess(table.sits.classify(model), labels.ravel()).overall_accuracy == 1
    longer = make_seasonal_cube(n_dates=90, step=12)
    class_map = longer.assign_coords(band=[band.upper() for band in BANDS]).sits.classify(model)
    np.testing.assert_array_equal(class_map == model.legend.codes[1], CODES == 40)


def test_mismatched_model_or_input_is_rejected(pretrained, trained):
    scene, _, scene_model = trained
    cube, model = pretrained
    with pytest.raises(geohsi.GeohsiError, match="only pretrained"):
        cube.sits.classify(model)
    with pytest.raises(geohsi.GeohsiError, match="lacks blue, green, red, nir. It has a, b, c, d"):
        cube.assign_coords(band=list("abcd")).sits.embed(model)
    with pytest.raises(geohsi.GeohsiError, match="another scale"):
        (cube * 10_000).sits.embed(model).compute()
    with pytest.raises(geohsi.GeohsiError, match="3 labels for 126 samples"):
        stack_pixels(cube).sits.fit(["a", "b", "a"])
    with pytest.raises(geohsi.GeohsiError, match="not <LiSTNet"):
        cube.sits.classify(scene_model)
    with pytest.raises(geohsi.GeohsiError, match="not <SITS-BERT"):
        scene.hsi.classify(model)


def test_extract_returns_the_mean_and_observed_fraction_of_each_polygon(tmp_path):
    cube = make_seasonal_cube(shape=(40, 14))

    def make_box(left, top, right, bottom):
        return shapely.box(
            *(cube.rio.transform() @ (left, bottom)), *(cube.rio.transform() @ (right, top))
        )

    shapes = [
        make_box(1, 2, 5, 30),
        make_box(3.1, 3.1, 3.2, 3.2),
        make_box(12, 0, 16, 2),
        make_box(50, 0, 60, 5),
    ]
    fields = geopandas.GeoDataFrame(
        {"crop": list("abab"), "class_name": list("xxyy")}, geometry=shapes, crs=CRS
    )
    fields.to_crs(4326).to_file(tmp_path / "fields.gpkg")
    with pytest.warns(geohsi.GeohsiWarning, match="1 of 4 polygons lie outside"):
        table = cube.chunk(x=3).sits.extract(tmp_path / "fields.gpkg")
    assert table.dims == ("sample", "time", "band")
    assert (list(table.crop), list(table.pixels)) == (list("abab"), [112, 1, 4, 0])
    np.testing.assert_allclose(table[0], cube[..., 2:30, 1:5].mean(("y", "x")), rtol=1e-5)
    np.testing.assert_array_equal(table[1], cube[..., 3, 3])
    np.testing.assert_allclose(
        table.observed[2], cube[:, 0, :2, 12:].count(("y", "x")) / 8, atol=1e-4
    )
    assert table[3].isnull().all()
    named_model = table.sits.fit(table.crop, epochs=1)
    assert table.sits.classify(named_model).class_names == ["a", "b"]
    numbered_model = table.sits.fit([1, 2, 1, 2], epochs=1)
    assert "class_names" not in table.sits.classify(numbered_model).attrs
    with pytest.raises(geohsi.GeohsiError, match="No polygon overlaps"):
        cube.sits.extract(fields[3:])
    with pytest.raises(geohsi.GeohsiError, match="none.gpkg"):
        cube.sits.extract(tmp_path / "none.gpkg")


def test_series_without_the_training_seasons_is_rejected(pretrained, tmp_path):
    cube, _ = pretrained
    labels = (cube.isel(time=0, band=0, drop=True).notnull() + 1).astype(int)
    cube.sits.fit(labels, network="svm").save(tmp_path / "model")
    model = geohsi.load_model(tmp_path / "model")
    assert cube.isel(time=slice(None, None, 3)).sits.classify(model).all()
    with pytest.raises(geohsi.GeohsiError, match="no date in or next to Jun, Jul"):
        cube.sel(time=slice("2023-04")).sits.classify(model)
