"""The HTML report: a map's accuracy, how it was measured, and its caveats, in a single file."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ..core.atomic import PathLike, check_suffix, stage_output
from ..core.errors import GeohsiError, GeohsiWarning, format_list, record_warnings
from ..core.legend import Colors, Legend
from ..core.provenance import Provenance
from ..core.values import get_quantity
from ..grid import Grid
from ..metrics.reports import Assessment, ValueAssessment, format_html
from ..spectral.scene import Scene
from .accuracy import SCATTER_SIZE, compute_confusion_size, plot_confusion, plot_scatter
from .layout import FigureSize, compute_image_size, compute_legend_width
from .lines import plot_spectra, plot_training
from .page import render_cards, render_list, render_page, render_section, render_table
from .rasters import (
    COLORBAR_WIDTH_INCHES,
    compute_overview,
    plot_map,
    plot_novelty,
    plot_scene,
    plot_uncertainty,
)

if TYPE_CHECKING:
    from ..models.model import Model

_CHART_SIZE = (9, 4.5)
_PAGE_WIDTH_INCHES = 10
_MAX_ZOOM = 1.3
_MIN_TEST_PIXELS = 20  # a proportion of so few is still uncertain by about 20 points
_LOW_RECALL = 0.5
_MAX_NOVELTY_PIXELS = 2**22
_MAX_NOVEL_FRACTION = 0.1  # of the scene; a few per cent of known ground is novel too

_CLASS_GLOSSARY = (
    "Overall accuracy is the share of the {population} that is mapped correctly. Recall is that "
    "share within one true class, and average accuracy is the mean of the recalls. Precision is "
    "the share of what is mapped as a class that truly is that class."
)
_NOVELTY_GLOSSARY = (
    "Novelty is the distance from a pixel to the most similar training label. Above 1, in red, the "
    "pixel lies outside the training data, so the map is unreliable there."
)
_VALUE_GLOSSARY = (
    "RMSE is the root mean squared error and MAE the mean absolute error, both in the unit of the "
    "values. Bias is positive if the predictions are too high. R² is the share of the variance "
    "that they explain."
)


def write_report(
    report: Assessment | ValueAssessment,
    path: PathLike,
    *,
    map: xr.DataArray | None = None,
    uncertainty: xr.DataArray | None = None,
    novelty: xr.DataArray | None = None,
    scene: Scene | None = None,
    labels: xr.DataArray | None = None,
    model: "Model | None" = None,
    title: str = "Accuracy report",
    colors: Colors = None,
    inputs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write an accuracy report, with its plots, as one self-contained HTML file.

    The report names the input files without their directories or URLs, describes the split of the
    labels, and lists geohsi's warnings about every input of this function and of `assess`.

    Parameters
    ----------
    report
        From `geohsi.assess`. Its figures and its confusion matrix or scatter plot are always shown.
    path
        The file to write.
    map, uncertainty
        Rasters to show. Lazy ones are computed.
    novelty
        From `compute_novelty`. By default it is computed from `scene` and `model`, if both are
        given and the scene has up to 4 million pixels.
    scene, labels
        A scene to show in true colour, if it has the bands, and with `labels` its classes' mean
        spectra. Of a cube, only the name and the novelty are shown.
    model
        A model to describe, with its held-out accuracy and its training curve.
    title
        The page's heading.
    colors
        As for `plot_map`.
    inputs
        Other files to name, such as ``{"Parcels": "parcels.gpkg"}``.
    overwrite
        Whether to replace an existing file.
    """
    if not isinstance(report, Assessment | ValueAssessment):
        raise GeohsiError(f"report must be a result of geohsi.assess, got {type(report).__name__}.")
    check_suffix(path, "HTML")
    sources = {
        "Imagery": _get_imagery_provenance(scene, model),
        "Map": Provenance.from_sources(report.map, map),
        "Test labels": report.labels,
        "Training labels": report.train,
        "Model trained on": getattr(model, "provenance", Provenance()),
    }
    for name, files in (inputs or {}).items():
        sources[name] = Provenance.from_sources(sources.get(name), files)
    caveats = [*_list_caveats(report), *Provenance.from_sources(*sources.values(), labels).warnings]
    facts = {name: format_list(source.inputs) for name, source in sources.items()}

    # The plots may compute lazy rasters, so the path is checked first.
    with stage_output(path, overwrite=overwrite) as draft:
        novelty = _compute_novelty(scene, model) if novelty is None else novelty
        if novelty is not None:
            novelty = compute_overview(novelty)
            caveats += _describe_novelty(novelty)
        sections = [render_cards(report.format_headline())]
        if caveats:
            sections.append(render_section("Read with care", render_list(caveats)))
        if map is not None:
            legend_width = compute_legend_width(Legend.from_attrs(map.attrs).display_names)
            plot = partial(plot_map, colors=colors)
            sections.append(_render_raster("Map", plot, map, legend_width or COLORBAR_WIDTH_INCHES))
        sections += _render_accuracy(report)
        table = render_table(facts | _describe_test(report))
        sections.append(render_section("Inputs and test", table))
        if uncertainty is not None:
            sections.append(_render_raster("Uncertainty", plot_uncertainty, uncertainty))
        if novelty is not None:
            section = _render_raster("Novelty", plot_novelty, novelty)
            sections.append(f"{section}\n<p><small>{escape(_NOVELTY_GLOSSARY)}</small></p>")
        if scene is not None and "time" not in scene.dims:
            sections += _render_scene(scene, labels, map, colors)
        if model is not None:
            sections += _render_model(model)
        draft.write_text(render_page(title, sections), encoding="utf-8")


def _get_imagery_provenance(scene: Scene | None, model: "Model | None") -> Provenance:
    """Return the scene's provenance, with the model's warnings about it, which no map records."""
    with (
        record_warnings() as raised,
        warnings.catch_warnings(action="ignore", category=GeohsiWarning),
    ):
        if scene is not None and model is not None:
            with suppress(GeohsiError):  # the scene may have been opened without its LiDAR
                model.features(scene)
    return Provenance.from_sources(scene).with_warnings(raised)


def _compute_novelty(scene: Scene | None, model: "Model | None") -> xr.DataArray | None:
    """Return the lazy novelty of a small scene or cube, or None if the model cannot give it."""
    if scene is None or model is None or model.detector is None or "sample" in scene.dims:
        return None
    if scene.sizes["y"] * scene.sizes["x"] > _MAX_NOVELTY_PIXELS:
        return None
    # The scene may have been opened without its LiDAR. Warnings about it are listed already.
    with suppress(GeohsiError), warnings.catch_warnings(action="ignore", category=GeohsiWarning):
        return (scene.sits if model.kind == "series" else scene.hsi).compute_novelty(model)
    return None


def _describe_novelty(novelty: xr.DataArray) -> list[str]:
    """Return a caveat if much of the map is novel."""
    fraction = int((novelty > 1).sum()) / max(int(novelty.count()), 1)
    if fraction <= _MAX_NOVEL_FRACTION:
        return []
    return [f"{fraction:.0%} of the scene is unlike every training label: see Novelty, below."]


def _list_caveats(report: Assessment | ValueAssessment) -> list[str]:
    caveats = report.format_caveats()
    if isinstance(report, ValueAssessment):
        if len(report.observed) < _MIN_TEST_PIXELS:
            caveats.append(f"The figures rest on only {len(report.observed)} test pixels.")
        if report.r2 <= 0:
            caveats.append("The predictions are no better than the mean of the test values.")
        return caveats

    counts, recalls = report.per_class.pixels, report.per_class.recall
    untested = [name for name, count in counts.items() if count == 0]
    rare = [f"{name} ({count})" for name, count in counts.items() if 0 < count < _MIN_TEST_PIXELS]
    missed = [f"{name} ({recall:.0%})" for name, recall in recalls.items() if recall < _LOW_RECALL]
    if untested:
        caveats.append(
            f"There is no test pixel of {format_list(untested)}, so the recall is unknown."
        )
    if rare:
        caveats.append(
            f"There are few test pixels of {format_list(rare)}, so those figures are rough."
        )
    if missed:
        caveats.append(f"The map finds under half of {format_list(missed)}.")
    if report.adjusted and report.labels.split:
        caveats.append("A split is not a random sample of the map, so the intervals may not hold.")
    return caveats


def _describe_test(report: Assessment | ValueAssessment) -> dict[str, str]:
    split = report.labels.split or "None is recorded: the test labels were supplied separately."
    independence = "The test labels were not checked against the training labels."
    if report.overlap is not None:
        independence = report.format_overlap()
    return {"Split": split, "Independence": independence}


def _copy_map_colors(
    labels: xr.DataArray, map: xr.DataArray | None, colors: Colors
) -> xr.DataArray:
    """Return `labels` with the colours in which the map is drawn."""
    label_legend = Legend.from_attrs(labels.attrs)
    map_legend = Legend.from_attrs({} if map is None else map.attrs)
    if not label_legend.codes:
        return labels
    # Either legend may lack some classes of the other.
    with warnings.catch_warnings(action="ignore", category=GeohsiWarning):
        if map_legend.codes:
            map_legend = map_legend.with_colors(colors, allow_missing=True)
            keys = map_legend.names if map_legend.names and label_legend.names else map_legend.codes
            colors = dict(zip(keys, map_legend.colors, strict=True))
        return labels.assign_attrs(label_legend.with_colors(colors, allow_missing=True).to_attrs())


def _render_accuracy(report: Assessment | ValueAssessment) -> list[str]:
    if isinstance(report, Assessment):
        population = "map's area" if report.adjusted else "test pixels"
        glossary = _CLASS_GLOSSARY.format(population=population)
        size = compute_confusion_size(report)
        plot = _render_plot("Confusion", partial(plot_confusion, report), size)
    else:
        glossary = _VALUE_GLOSSARY
        plot = _render_plot("Predicted and observed", partial(plot_scatter, report), SCATTER_SIZE)
    body = f"{format_html(report.format_details())}\n<p><small>{escape(glossary)}</small></p>"
    return [render_section("Accuracy", body), plot]


def _render_scene(
    scene: Scene, labels: xr.DataArray | None, map: xr.DataArray | None, colors: Colors
) -> list[str]:
    sections = []
    with suppress(GeohsiError):  # the scene may have no visible bands
        sections.append(_render_raster("Scene", plot_scene, scene))
    if labels is not None and get_quantity(labels) is None:
        plot = partial(plot_spectra, scene, _copy_map_colors(labels, map, colors))
        sections.append(_render_plot("Mean spectra", plot, _CHART_SIZE))
    return sections


def _render_model(model: "Model") -> list[str]:
    sections = [render_section("Model", model._repr_html_())]
    if len(model.history) or model.held_out:
        sections.append(_render_plot("Training", partial(plot_training, model), _CHART_SIZE))
    return sections


def _render_raster(
    title: str, plot: Callable[..., Any], raster: Scene, legend_width: float = COLORBAR_WIDTH_INCHES
) -> str:
    width, height = compute_image_size(Grid.from_xarray(raster), legend_width)
    zoom = np.clip(_PAGE_WIDTH_INCHES / width, 1, _MAX_ZOOM)
    return _render_plot(title, partial(plot, raster), (zoom * width, zoom * height))


def _render_plot(title: str, plot: Callable[..., Any], size: FigureSize) -> str:
    """Return a section with an inline SVG, whose text the browser renders in any script."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(size, layout="compressed")  # pyplot would open a window
    plot(ax=figure.subplots())
    svg = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "geohsi"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", dpi=150, bbox_inches="tight", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return render_section(title, f'<img alt="{escape(title)}" src="{source}">')
