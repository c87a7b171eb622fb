"""The `geohsi` command, which parses options and delegates to the API.

So that help is immediate, no module of this package imports NumPy, xarray or torch at its top. The
names in `geohsi` load at first use, and other imports are inside the functions that need them.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, NoReturn

import typer

import geohsi

from . import (
    accuracy,
    files,
    gap_filling,
    labelling,
    objects,
    prediction,
    series,
    spectra,
    training,
)
from .command import CommandResult, build_callback, print_message

COMMANDS: dict[str, Callable[..., CommandResult]] = {
    "info": files.describe_source,
    "ingest": files.ingest_source,
    "train": training.train_model,
    "classify": prediction.classify_sources,
    "predict": prediction.predict_values,
    "cluster": labelling.cluster_pixels,
    "suggest": labelling.suggest_labels,
    "label-errors": labelling.find_label_errors,
    "validation-sample": accuracy.sample_validation_points,
    "assess": accuracy.assess_maps,
    "cross-validate": training.cross_validate_model,
    "band-importance": accuracy.compute_band_importance,
    "segment-objects": objects.segment_objects,
    "segment-crowns": objects.segment_crowns,
    "zonal-stats": objects.compute_zonal_statistics,
    "index": spectra.compute_index,
    "match": spectra.match_spectra,
    "unmix": spectra.unmix_spectra,
    "composite": series.compute_composite,
    "phenology": series.extract_phenology,
    "changes": series.detect_changes,
    "reconstruct": gap_filling.reconstruct_series,
    "validate": gap_filling.validate_filling,
    "pretrain": gap_filling.pretrain_model,
    "embed": gap_filling.embed_series,
    "check-device": prediction.check_device,
}

_INTERRUPTED_STATUS = 130


@cache
def build_command_group() -> Any:
    """Return the Click group of all commands."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,  # plain help avoids the import of rich
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(_print_version_or_help)
    for name, function in COMMANDS.items():
        app.command(name)(build_callback(function))
    return typer.main.get_command(app)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit status."""
    group = build_command_group()
    try:
        # Expanding globs on Windows would turn a quoted mosaic into several scenes.
        status = group.main(arguments, "geohsi", standalone_mode=False, windows_expand_args=False)
    except typer.TyperException as error:
        print_message("error", error.format_message())
        return error.exit_code
    return status or 0


def script() -> NoReturn:
    """Run `main` as the entry point of a process."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = main()
    if status == _INTERRUPTED_STATUS:
        os._exit(status)  # `sys.exit` would wait for Dask's threads to finish their tiles
    sys.exit(status)


def _print_version_or_help(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Maps from hyperspectral scenes, LiDAR and satellite time series."""
    if version or context.invoked_subcommand is None:
        print(f"geohsi {geohsi.__version__}" if version else context.get_help())
        raise typer.Exit
