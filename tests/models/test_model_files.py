"""Model files that are unrecognised, corrupt or have invalid settings."""

import json
import pickle
import random
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy

import geohsi
from geohsi.models.model_file import ModelRecord

FUZZ_VALUES = [
    None,
    -1,
    0,
    3,
    10**12,
    1e308,
    "",
    "os.system",
    [],
    [[]],
    [10**9],
    {},
    {"a": 1},
    True,
]


def test_existing_model_file_is_not_overwritten_by_default(trained, tmp_path):
    _, _, model = trained
    model.save(tmp_path / "model")
    with pytest.raises(geohsi.GeohsiError, match="overwrite=True"):
        model.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "model.safetensors cannot be read"),
        (pickle.dumps(print), "model.safetensors cannot be read"),
        ((2**60).to_bytes(8, "little") + b"{}", "model.safetensors cannot be read"),
        (safetensors.numpy.save({"w": np.ones(1)}), "not a geohsi model"),
        (safetensors.numpy.save({}, {"geohsi": "[" * 100_000}), "cannot be read"),
        (safetensors.numpy.save({}, {"geohsi": json.dumps({"format": 99})}), "Upgrade geohsi"),
    ],
    ids=range(6),
)
@pytest.mark.usefixtures("resource_limits")
def test_unreadable_model_file_is_rejected(content, message, tmp_path):
    if content:
        (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(geohsi.GeohsiError, match=message):
        geohsi.load_model(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-1],
        lambda data: data[:-9000] + bytes(4096) + data[-4904:],
        lambda data: data.replace(b"water", b"wafer"),
    ],
)
def test_corruption_is_detected(trained, corrupt, tmp_path):
    _, _, model = trained
    path = tmp_path / "model"
    model.save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(geohsi.GeohsiError, match="model cannot be read"):
        geohsi.load_model(path)


def write_with_settings(record, path, **changes):
    changed = ModelRecord(record.kind, record.settings | changes, record.arrays)
    changed.write(path, overwrite=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"band_count": 10**12},
        {"layer_count": 10**12},
        {"window": 10**9 + 1},
        {"network": "os.system"},
    ],
)
@pytest.mark.usefixtures("resource_limits")
def test_implausible_settings_are_rejected_in_bounded_memory(trained, settings, tmp_path):
    _, _, model = trained
    path = tmp_path / "model"
    model.save(path)
    write_with_settings(ModelRecord.read(path), path, **settings)
    tracemalloc.start()
    try:
        with pytest.raises(geohsi.GeohsiError, match="model cannot be read"):
            geohsi.load_model(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("modality", ["scene", "series"])
def test_fuzzed_settings_load_or_raise_a_geohsi_error(modality, request, tmp_path):
    *_, model = request.getfixturevalue("trained" if modality == "scene" else "pretrained")
    path = tmp_path / "model"
    model.save(path)
    record = ModelRecord.read(path)
    rng = random.Random(0)
    summaries = []
    for key in list(record.settings) * 3:
        with suppress(geohsi.GeohsiError):
            write_with_settings(record, path, **{key: rng.choice(FUZZ_VALUES)})
            summaries.append(str(geohsi.load_model(path)))
    assert len(summaries) < 2 * len(record.settings)
