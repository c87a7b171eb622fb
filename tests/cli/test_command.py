"""What all commands share: help, defaults, messages, outputs and the exit status."""

import inspect
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

import geohsi
from geohsi.accessors import SceneAccessor, SeriesAccessor
from geohsi.cli import build_command_group
from geohsi.cli.command import format_message
from geohsi.cli.options import parse_class_weights, parse_list
from geohsi.core.errors import Argument

COMMANDS = build_command_group().commands
OPENERS = [geohsi.open_scene, geohsi.open_series]
FUNCTIONS_BY_COMMAND = {
    "info": OPENERS,
    "ingest": [*OPENERS, geohsi.write_zarr],
    "train": [*OPENERS, geohsi.open_labels, geohsi.split_labels, geohsi.fit],
    "classify": [*OPENERS, SceneAccessor.classify, geohsi.uncertainty],
    "predict": [*OPENERS, SceneAccessor.predict],
    "cross-validate": [*OPENERS, geohsi.open_labels, geohsi.cross_validate, geohsi.fit],
    "assess": [geohsi.open_labels, geohsi.assess, geohsi.write_report],
    "zonal-stats": [geohsi.zonal_stats],
    "pretrain": [geohsi.open_series, SeriesAccessor.pretrain],
    "reconstruct": [geohsi.open_series, SeriesAccessor.reconstruct],
    "validate": [geohsi.open_series, SeriesAccessor.validate],
    "embed": [geohsi.open_series, SeriesAccessor.embed],
    "cluster": [*OPENERS, SceneAccessor.cluster_pixels],
    "suggest": [*OPENERS, SceneAccessor.suggest_labels],
    "label-errors": [*OPENERS, geohsi.find_label_errors],
    "validation-sample": [geohsi.sample_validation_points],
    "band-importance": [*OPENERS, geohsi.compute_band_importance],
    "segment-objects": [*OPENERS, SceneAccessor.segment_objects, SceneAccessor.probabilities],
    "segment-crowns": [geohsi.open_scene, SceneAccessor.segment_crowns],
    "index": [*OPENERS, SceneAccessor.compute_index],
    "match": [geohsi.open_library, SceneAccessor.match_spectra],
    "unmix": [geohsi.open_library, SceneAccessor.unmix_spectra],
    "composite": [geohsi.open_series, SeriesAccessor.compute_composite],
    "phenology": [geohsi.open_series, SeriesAccessor.extract_phenology],
    "changes": [geohsi.open_series, SeriesAccessor.detect_changes],
    "check-device": [geohsi.fit],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_defaults_are_those_of_the_api(name):
    # An option whose default is None is not passed on, and --smooth is a flag for a width.
    defaults = {
        option.name: option.default
        for option in COMMANDS[name].params
        if option.default is not None and option.name != "smooth"
    }
    for function in FUNCTIONS_BY_COMMAND[name]:
        for key, parameter in inspect.signature(function).parameters.items():
            is_renamed = (function, key) == (geohsi.open_series, "buffer")
            if key in defaults and parameter.default is not parameter.empty and not is_renamed:
                assert defaults[key] == parameter.default, key


def test_help_imports_no_numerical_library():
    code = (
        "import sys; from geohsi.cli import COMMANDS, main;"
        "[main([*name.split(), '--help']) for name in ('', *COMMANDS)];"
        "sys.exit(' '.join({'numpy', 'xarray', 'torch', 'dask', 'rich'} & set(sys.modules)) or 0)"
    )
    completed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (0, "")
    assert all(f"Usage: geohsi {name} " in completed.stdout for name in COMMANDS)


def test_the_module_runs_as_the_command():
    output = subprocess.check_output([sys.executable, "-m", "geohsi", "--version"], text=True)
    assert output == f"geohsi {version('geohsi')}\n"


def test_no_summary_is_truncated_in_the_list_of_commands(run):
    assert "...\n" not in run("--help").stdout.split("Commands:")[1]


def test_the_manual_has_a_valid_example_of_every_command():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    lines = re.findall(r"^geohsi (.*)", manual.replace("\\\n", ""), re.M)
    examples = [shlex.split(line, comments=True) for line in lines]
    assert {name for name, *_ in examples} == set(COMMANDS)
    for name, *arguments in examples:
        COMMANDS[name].make_context(name, arguments)


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("info nothing.tif", 1, "nothing.tif does not exist"),
        ("info casi.tif --colour", 2, "--colour"),
        ("info casi.tif --like dsm.tif --clip fields.gpkg", 1, "either --like or --clip"),
        ("classify casi.tif -o cover.tif", 2, "--model"),
        ("classify casi.tif --model casi.tif -o cover.tif", 1, "casi.tif cannot be read"),
        ("classify casi.tif --model model.safetensors -o cover.tif", 1, "--lidar"),
        ("train casi.tif --labels truth.tif --train most -o new", 2, "expected a fraction"),
        ("train casi.tif --labels truth.tif --device abacus -o new", 1, "abacus"),
        ("train casi.tif --labels truth.tif --network oak -o new", 1, "--network must be one of"),
        ("train casi.tif --labels truth.tif --label-variable x -o new", 1, "--label-variable"),
        ("suggest casi.tif --count 2 -o points.csv", 1, "Name it points.gpkg"),
        ("validation-sample truth.tif --html a.html -o a.gpkg", 1, "both --html and --scene"),
        ("band-importance casi.tif --model m --labels truth.tif --plot a.doc", 1, ".png"),
        ("segment-objects casi.tif --model m -o ids.tif", 1, "must end in .gpkg"),
        ("train casi.tif --labels fields.gpkg -o new", 1, "--column"),
        ("train casi.tif --labels truth.tif --html a.html -o new", 1, "Pass --train"),
    ],
)
def test_an_input_error_is_one_line(get_error, scene_files, line, status, expected):
    assert expected in get_error(line, status)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("dsm.tif", "exists. Pass --overwrite to"),
        ("casi.tif --overwrite", "is an input"),
        ("elsewhere/../truth.tif --overwrite", "is an input"),
        ("dsm.tif/model", "cannot be written"),
        ("model.csv", "Name it model.safetensors"),
        ("{name}.safetensors", "writes one output"),
    ],
)
def test_outputs_are_checked_before_reading(get_error, scene_files, monkeypatch, output, expected):
    monkeypatch.setattr(geohsi, "open_scene", None)
    assert expected in get_error(f"train casi.tif --labels truth.tif -o {output}")


def test_both_files_of_an_envi_pair_are_inputs(get_error):
    for name in ("line.hdr", "line.img", "m"):
        Path(name).touch()
    assert "is an input" in get_error("classify line.hdr --model m -o line.img --overwrite")


def test_a_warning_is_one_line(run, scene_files):
    stderr = run("assess truth.tif --labels truth.tif --classes 10,7").stderr
    assert stderr == "geohsi: warning: truth.tif has no pixel of class 7 in the scene.\n"


def test_an_interrupt_exits_with_130_and_no_traceback(run, scene_files, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(geohsi, "open_scene", interrupt)
    assert not run("info casi.tif", status=130).stderr


@pytest.mark.parametrize(
    ("argument", "in_api", "in_command"),
    [
        (Argument("cloud_buffer"), "cloud_buffer=", "--cloud-buffer"),
        (Argument("scale", subject=True), "scale", "--scale"),
        (Argument("scale", 1), "scale=1", "--scale 1"),
        (Argument("check", False), "check=False", "--no-check"),
        (Argument("layer", "old plots"), "layer='old plots'", "--layer 'old plots'"),
        (Argument("bands", {"red": "B3"}), "bands={'red': 'B3'}", "--bands red=B3"),
        (Argument("clear", [0, -1], to="open"), "clear=[0, -1] to open", "--clear 0,-1"),
        (Argument("chunks", 9), "chunks=9", "chunks=9"),
    ],
)
def test_arguments_in_messages_become_options(argument, in_api, in_command):
    error = geohsi.GeohsiError("Pass ", argument, ".")
    assert (str(error), error.argument) == (f"Pass {in_api}.", argument.name)
    option_names = {"cloud_buffer", "scale", "check", "layer", "bands", "clear"}
    assert format_message(error, option_names) == f"Pass {in_command}."


def test_lists_and_mappings_are_parsed():
    assert parse_list('water, "corn, no till",7') == ["water", "corn, no till", 7]
    assert parse_list("10=water,red=3") == {10: "water", "red": 3}
    assert parse_class_weights("water=2,40=0.5") == {"water": 2, 40: 0.5}


@pytest.mark.parametrize("text", ["", "10=water,road", "water,road", "water=heavy"])
def test_malformed_weights_are_rejected(text):
    with pytest.raises(typer.BadParameter):
        parse_class_weights(text)
