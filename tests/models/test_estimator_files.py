"""scikit-learn classifiers are stored without pickle."""

import pytest
import xarray as xr
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import geohsi
from tests.helpers import make_striped_scene


class CustomSVC(SVC):
    pass


@pytest.mark.parametrize(
    "classifier",
    [
        RandomForestClassifier(5),
        HistGradientBoostingClassifier(max_iter=3),
        KNeighborsClassifier(algorithm="kd_tree"),
        make_pipeline(StandardScaler(), SVC()),
    ],
)
def test_classifier_round_trips_without_pickle(classifier, tmp_path, monkeypatch):
    scene, labels = make_striped_scene()
    model = scene.hsi.fit(labels, network=classifier)
    model.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        for name in ("load", "loads"):
            patch.setattr(f"pickle.{name}", pytest.fail)
        loaded = geohsi.load_model(tmp_path / "model")
    xr.testing.assert_identical(*(scene.hsi.probabilities(m).compute() for m in (loaded, model)))


def test_custom_class_is_loaded_only_if_trusted(tmp_path):
    scene, labels = make_striped_scene()
    scene.hsi.fit(labels, network=CustomSVC()).save(tmp_path / "model")
    with pytest.raises(geohsi.GeohsiError, match=r"trusted=\['.*CustomSVC'\]"):
        geohsi.load_model(tmp_path / "model")
    assert isinstance(
        geohsi.load_model(tmp_path / "model", trusted=[f"{__name__}.CustomSVC"]).network, CustomSVC
    )


@pytest.mark.parametrize("attribute", ["children_left", "feature"])
def test_tree_with_an_out_of_range_index_is_rejected(attribute, tmp_path):
    scene, labels = make_striped_scene()
    model = scene.hsi.fit(labels, network=RandomForestClassifier(2))
    getattr(model.network.estimators_[1].tree_, attribute)[0] = 10**9
    model.save(tmp_path / "model")
    with pytest.raises(geohsi.GeohsiError, match="trees is broken"):
        geohsi.load_model(tmp_path / "model")
