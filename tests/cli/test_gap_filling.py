"""`reconstruct`, `validate`, `pretrain` and `embed`."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import geohsi

RECONSTRUCT = "reconstruct cube.zarr --method linear"


def test_reconstruct_fills_the_masked_dates(run, cube):
    run(f"{RECONSTRUCT} --mask 2023-03/2023-04 --mask 2023-09 -o filled.zarr")
    expected = cube.sits.reconstruct(mask=cube.time.dt.month.isin([3, 4, 9]), method="linear")
    np.testing.assert_array_equal(geohsi.open_series("filled.zarr"), expected)


@pytest.mark.parametrize(
    ("period", "expected"),
    [("2031", "covers no date"), ("July", "must be a day"), ("2023-13", "must be a day")],
)
def test_an_invalid_period_is_rejected(get_error, cube, period, expected):
    assert expected in get_error(f"{RECONSTRUCT} --mask {period} -o filled.zarr")


def test_reconstruct_writes_a_geotiff_for_each_requested_date(run, cube):
    options = "--model bert.safetensors --method bert --times 2023-05-01,2023-06-01"
    run(f"reconstruct cube.zarr {options} -o filled")
    assert sorted(file.stem for file in Path("filled").iterdir()) == ["2023-05-01", "2023-06-01"]


def test_reconstruct_fills_the_index_itself(run, cube):
    run(f"{RECONSTRUCT} --index NDVI -o filled.zarr")
    expected = cube.sits.compute_index(["NDVI"]).sits.reconstruct(method="linear")
    np.testing.assert_array_equal(geohsi.open_series("filled.zarr"), expected)


def test_a_screened_cloud_is_replaced_and_marked(run, cube):
    cloudy = cube.fillna(0.2)
    cloudy[20, :, :5] += 0.5
    geohsi.write_zarr(cloudy, "cloudy.zarr")
    run("reconstruct cloudy.zarr --method linear --screen --quality -o filled.zarr")
    filled = xr.open_zarr("filled.zarr", consolidated=False, chunks=None)
    assert not filled.observed[20, :, :5].any()
    assert filled.error[20, :, :5].min() > 0
    assert filled.reflectance.max() < 0.5
    np.testing.assert_array_equal(geohsi.open_series("filled.zarr"), filled.reflectance)


def test_validate_prints_the_errors_of_the_api(run, cube):
    line = "validate cube.zarr --method linear --mask 2023-07"
    expected = cube.sits.validate(mask=cube.time.dt.month == 7, methods=["linear"])
    errors = run(f"{line} --json").json
    assert errors["mask"]["linear"] == pytest.approx(expected.iloc[0].to_dict())
    assert "covered" in run(line).stdout


def test_a_pretrained_model_embeds_but_does_not_classify(run, get_error, cube):
    result = run("pretrain cube.zarr --epochs 1 --pixels 30 -o own.safetensors --json").json
    model = geohsi.load_model("own.safetensors")
    assert result["model"] == model.summary()
    run("embed cube.zarr --model own.safetensors -o features.zarr")
    features = xr.open_zarr("features.zarr", consolidated=False).embedding
    np.testing.assert_allclose(features, cube.sits.embed(model), atol=1e-4)
    assert "pretrained" in get_error("classify cube.zarr --model own.safetensors -o map.tif")
