from dataclasses import replace

import numpy as np
import pytest
from matplotlib.dates import date2num

import geohsi
from tests.helpers import make_raster, make_seasonal_cube, make_striped_scene


def test_spectra_are_class_means_with_gaps_at_bad_and_dropped_bands():
    scene, labels = make_striped_scene(shape=(70, 150))
    scene = scene.assign_coords(good_band=scene.band != 3).drop_isel(band=range(10, 15))
    scene = scene.where(scene.y != scene.y[0]).chunk(y=70, x=64)
    ax = geohsi.plot_spectra(scene, labels)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels.class_names
    for line, code in zip(ax.lines, labels.class_codes, strict=True):
        mean = scene.spectra.where(labels == code).mean(["y", "x"]).where(scene.good_band)
        np.testing.assert_allclose(line.get_ydata(), np.insert(mean.values, 10, np.nan), rtol=1e-5)
        np.testing.assert_allclose(np.delete(line.get_xdata(), 10), scene.wavelength)


def test_spectra_read_only_the_tiles_with_labels():
    scene, labels = make_striped_scene(shape=(70, 150), lidar=False)
    block_ids = []

    def record_block(block, block_id=None):
        block_ids.append(block_id)
        return block

    lazy = scene.spectra.data.rechunk((-1, 70, 75))
    recorded = scene.spectra.copy(data=lazy.map_blocks(record_block, meta=lazy._meta))
    geohsi.plot_spectra(recorded, labels.where(labels == 10))
    assert block_ids == [(0, 0, 0)]


def test_spectra_of_a_large_lazy_cluster_map_are_means_of_a_sample(monkeypatch):
    scene, labels = make_striped_scene(lidar=False)
    clusters = labels.where(labels.y < labels.y[0]).chunk(x=16)
    expected = geohsi.plot_spectra(scene, clusters)
    monkeypatch.setattr("geohsi.plots.lines._MAX_UNSAMPLED_PIXELS", 100)
    monkeypatch.setattr("geohsi.plots.lines._CLASS_SAMPLE_SIZE", 150)
    ax = geohsi.plot_spectra(scene, clusters)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels.class_names
    for line, expected_line in zip(ax.lines, expected.lines, strict=True):
        np.testing.assert_allclose(line.get_ydata(), expected_line.get_ydata(), atol=20)


def test_the_classes_of_a_series_are_drawn_as_mean_ndvi():
    cube, clusters = make_seasonal_cube(), make_raster(np.tile([1] * 7 + [2] * 7, (9, 1)))
    red, nir = cube.sel(band="red"), cube.sel(band="nir")
    expected = ((nir - red) / (nir + red)).where(clusters == 2).mean(["y", "x"])
    ax = geohsi.plot_spectra(cube, clusters)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), expected, atol=1e-6)
    assert ax.get_ylabel() == "Mean NDVI"


def test_a_series_marks_the_seasons_and_the_change_of_its_pixel():
    cube = make_seasonal_cube(60)
    seasons, point = (
        cube.sits.extract_phenology("NDVI"),
        {"x": cube.x.values[2], "y": cube.y.values[1]},
    )
    dates = make_raster(
        np.datetime64("2023-08-01", "ns") + np.arange(126).reshape(9, 14).astype("m8[D]")
    )
    ax = geohsi.plot_series(cube, seasons=seasons, changes=dates.to_dataset(name="date"), **point)
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert (ax.get_ylabel(), legend) == ("NDVI", ["Clear", "Season", "Peak", "Change (2023-08-17)"])
    first = seasons.sel(point).isel(year=0, season=0)
    assert ax.patches[0].get_bbox().intervalx.tolist() == [
        date2num(first[name].values) for name in ("start", "end")
    ]
    ndvi = cube.sits.compute_index("NDVI")
    assert geohsi.plot_series(ndvi, seasons=seasons, **point).get_ylabel() == "NDVI"
    with pytest.raises(geohsi.GeohsiError, match="changes must be a Dataset.*got DataArray"):
        geohsi.plot_series(cube, changes=dates, **point)


def test_confusion_has_true_classes_in_rows():
    labels = make_raster(np.array([[1, 1, 1, 1, 2, 2]]))
    labels = geohsi.open_labels(labels, like=labels, classes={1: "$\\oak$", 2: "pine"})
    ax = geohsi.plot_confusion(geohsi.assess(labels.copy(data=[[1, 1, 1, 2, 2, 2]]), labels))
    ax.figure.canvas.draw()
    np.testing.assert_allclose(ax.images[0].get_array(), [[0.75, 0.25], [0, 1]])
    cells = {text.get_position(): text.get_text() for text in ax.texts}
    assert cells == {(0, 0): "3", (1, 0): "1", (1, 1): "2"}
    assert [text.get_text() for text in ax.get_yticklabels()] == ["$\\oak$", "pine"]


def test_confusion_of_many_classes_omits_annotations_and_some_ticks():
    codes = make_raster(np.arange(1, 301).reshape(15, 20))
    ax = geohsi.plot_confusion(geohsi.assess(codes, codes))
    assert (len(ax.texts), len(ax.get_xticks())) == (0, 50)


def test_the_training_curve_is_the_models_history(trained):
    model = trained[2]
    np.testing.assert_array_equal(geohsi.plot_training(model).lines[0].get_ydata(), model.history)
    with pytest.raises(geohsi.GeohsiError, match="training losses"):
        geohsi.plot_training(replace(model, history=model.history[:0]))


def test_a_series_shows_clear_hidden_and_reconstructed_values():
    cube = make_seasonal_cube()
    mask = cube.time.dt.month == 6
    filled = cube.sits.reconstruct(mask=mask, method="linear", times="7D")
    point = {"x": float(cube.x[5]), "y": float(cube.y[2])}
    ax = geohsi.plot_series(cube, filled, mask, x=point["x"] + 0.9, y=point["y"], band="red")
    lines, pixel = (
        {line.get_label(): line.get_ydata() for line in ax.lines},
        point | {"band": "red"},
    )
    np.testing.assert_array_equal(lines["Clear"], cube.sel(pixel).where(~mask))
    np.testing.assert_array_equal(lines["Hidden"], cube.sel(pixel).where(mask))
    np.testing.assert_array_equal(lines["Reconstructed"], filled.sel(pixel))
    assert len(geohsi.plot_series(cube, **point).lines) == 1


def test_a_point_outside_the_cube_is_refused():
    cube = make_seasonal_cube()
    with pytest.raises(geohsi.GeohsiError, match="x=5 lies outside the cube"):
        geohsi.plot_series(cube, x=5, y=float(cube.y[0]))
