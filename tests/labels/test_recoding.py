"""Class names survive masking, but no arithmetic that changes what the codes mean."""

import json
import pickle

import numpy as np
import pytest
import xarray as xr

import geohsi
from geohsi.core.values import get_quantity
from geohsi.labels.samples import LabelledPixels
from tests.helpers import make_raster

NAMES = ("crop", "forest", "road", "water")
CODES = np.tile(np.arange(1, 5).repeat(3), (9, 1))


def make_labels(codes=CODES):
    array = make_raster(codes)
    return geohsi.open_labels(array, like=array, classes=dict(enumerate(NAMES, 1)))


def get_names(labels):
    return LabelledPixels.from_scene(labels, labels).legend.names


def mask_rows(labels):
    return labels.where(labels.y > labels.y[5])


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    "recode",
    [
        lambda labels: labels - 1,
        lambda labels: mask_rows(labels) - 1,
        lambda labels: mask_rows(5 - labels),
        lambda labels: labels // 2,
        lambda labels: labels[2:, 3:].T % 3,
        lambda labels: mask_rows(np.minimum(labels, 2)),
        lambda labels: mask_rows(labels.where(labels != 3, 2)),
        lambda labels: (labels == 3) * 2,
        lambda labels: pickle.loads(pickle.dumps(labels)) - 1,
    ],
)
def test_recoding_drops_the_names(recode, is_lazy):
    labels = make_labels().chunk(5) if is_lazy else make_labels()
    assert get_names(recode(labels)) is None


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (mask_rows, NAMES),
        (lambda labels: labels * (labels != 4), NAMES[:3]),
        (lambda labels: labels.where(labels > 1)[::-1, 3:].T.copy(), NAMES[1:]),
        (lambda labels: xr.Dataset({"cover": labels}).cover.astype("int64"), NAMES),
    ],
)
def test_masking_keeps_the_names(mask, expected, is_lazy):
    labels = make_labels().chunk(5) if is_lazy else make_labels()
    assert get_names(mask(labels)) == expected


def test_in_place_arithmetic_drops_the_names_but_a_correction_does_not():
    labels = make_labels()
    labels[0, :2] = 3
    assert get_names(labels) == NAMES
    labels -= 1
    assert get_names(labels) is None


@pytest.mark.parametrize(("shift", "code"), [(lambda a: a - 1, 255), (lambda a: a + 1, 1)])
def test_arithmetic_that_turns_nodata_into_a_class_is_refused(shift, code):
    labels = make_labels(CODES * (np.arange(9) > 2)[:, None])
    with pytest.raises(geohsi.GeohsiError, match=f"nodata, 0, into the class {code}.*with_legend"):
        get_names(shift(labels))


def test_class_codes_are_serialised_as_a_plain_list():
    codes = make_labels().class_codes
    assert json.dumps(codes) == "[1, 2, 3, 4]"
    assert type(pickle.loads(pickle.dumps(codes))) is list


def test_a_comparison_of_values_is_not_a_quantity():
    heights = geohsi.open_values(make_raster(CODES / 2), like=make_raster(CODES), quantity="height")
    assert (get_quantity(heights), get_quantity(heights > 1)) == ("height", None)
