import numpy as np
import pytest
import scipy.io

import geohsi
from geohsi.datasets import open_houston, open_indian_pines, simulate_delivery, simulate_houston
from tests.helpers import write_mat73, write_tiff


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """A small simulated scene under the names of the contest's files."""
    directory = tmp_path_factory.mktemp("houston")
    simulate_houston(directory, shape=(60, 130), n_bands=6)
    for path in list(directory.iterdir()):
        path.rename(directory / path.name.replace("simulated_", "2013_IEEE_GRSS_DF_Contest_"))
    return directory


def test_houston_opens_as_released(release_directory):
    scene, train, test = open_houston(release_directory)
    assert (scene.spectra.shape, scene.lidar.shape) == ((6, 60, 130), (1, 60, 130))
    assert scene.rio.crs == "EPSG:26915"
    assert len(train.class_names) == len(test.class_names) == 15
    assert not ((train > 0) & (test > 0)).any()


@pytest.mark.parametrize("layout", ["positions", "two variables", "one file", "tiffs", "paths"])
def test_houstons_other_layouts_give_the_same_arrays(release_directory, layout, tmp_path):
    expected = open_houston(release_directory)
    hsi, lidar = expected[0].spectra.values.transpose(1, 2, 0), expected[0].lidar.values[0]
    train, test = expected[1].values, expected[2].values
    paths = {}
    if layout == "one file":
        scipy.io.savemat(
            tmp_path / "Houston.mat", {"HSI": hsi, "LiDAR": lidar, "TR": train, "TE": test}
        )
    else:
        write_mat73(tmp_path / "houston_hsi.mat", houston_hsi=hsi)
        scipy.io.savemat(tmp_path / "houston_lidar.mat", {"houston_lidar": lidar})
    if layout == "positions":
        scipy.io.savemat(tmp_path / "houston_gt.mat", {"houston_gt": train + test})
        np.save(tmp_path / "trainpos.npy", np.argwhere(train)[:, ::-1] + 1)
    elif layout == "two variables":
        scipy.io.savemat(
            tmp_path / "houston_gt.mat", {"houston_gt_tr": train, "houston_gt_te": test}
        )
    elif layout == "tiffs":
        write_tiff(tmp_path / "TRLabel.tif", train, None, None)
        write_tiff(tmp_path / "TSLabel.tif", test, None, None)
    elif layout == "paths":
        paths = {"train": write_tiff(tmp_path / "a.tif", train, None, None)}
        paths["test"] = write_tiff(tmp_path / "b.tif", test, None, None)

    scene, *labels = open_houston(tmp_path, **paths)
    np.testing.assert_array_equal(scene.spectra, expected[0].spectra)
    np.testing.assert_array_equal(scene.lidar, expected[0].lidar)
    np.testing.assert_array_equal(labels, [train, test])
    assert labels[0].class_names == expected[1].class_names


def test_unnamed_test_labels_take_the_training_labels_names(release_directory, tmp_path):
    regions = (
        next(release_directory.glob("*_TR.txt"))
        .read_text()
        .replace("Healthy grass", "grass_healthy")
    )
    (tmp_path / "a.txt").write_text(regions)
    codes = write_tiff(tmp_path / "b.tif", open_houston(release_directory)[2].values, None, None)
    _, train, test = open_houston(release_directory, train=tmp_path / "a.txt", test=codes)
    assert test.class_names == train.class_names
    assert test.class_names[0] == "grass_healthy"


def test_a_directory_without_houston_is_refused(tmp_path):
    with pytest.raises(geohsi.GeohsiError, match="no file for Houston's hsi"):
        open_houston(tmp_path)


def test_indian_pines_has_its_published_shape_and_labels():
    scene, labels = open_indian_pines()
    assert scene.spectra.shape == (200, 145, 145)
    assert ((labels > 0).sum(), (labels == 9).sum(), labels.class_names[8]) == (10_249, 20, "Oats")


def test_the_simulated_delivery_opens(tmp_path):
    simulate_delivery(tmp_path, n_days=12)
    cube = geohsi.open_series(tmp_path)
    assert cube.shape == (12, 4, 40, 56)
    assert 0.2 < cube.notnull().mean() < 1
