"""The user's copy of Houston 2013, in any of the common file layouts."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from ..core.atomic import PathLike
from ..core.errors import GeohsiError, format_list, wrap_read_errors
from ..core.legend import Legend, get_label_mask
from ..io.files import File
from ..io.formats.matlab import list_matlab_images
from ..io.scene import open_scene
from ..labels.opening import open_labels

CLASSES = (
    "Healthy grass",
    "Stressed grass",
    "Synthetic grass",
    "Trees",
    "Soil",
    "Water",
    "Residential",
    "Commercial",
    "Road",
    "Highway",
    "Railway",
    "Parking lot 1",
    "Parking lot 2",
    "Tennis court",
    "Running track",
)

# The role of a file or variable, by a pattern in its lower-case name. The first match applies.
_ROLE_PATTERNS = {
    "lidar": "lidar|dsm",
    "train": r"train|(?<![a-z])tr(label|(?![a-z]))",
    "test": r"test|(?<![a-z])(te|ts|va)(label|(?![a-z]))",
    "truth": r"truth|label|(?<![a-z])gt(?![a-z])",
    "hsi": "hsi|casi|hyper|^houston[^a-z]*$",
}
_SUFFIXES = {".tif", ".tiff", ".mat", ".txt", ".npy"}


class _Source(NamedTuple):
    path: Path
    variable: str | None = None  # in a MATLAB file with several images


def open_houston(
    directory: PathLike | None = None,
    *,
    hsi: PathLike | None = None,
    lidar: PathLike | None = None,
    train: PathLike | None = None,
    test: PathLike | None = None,
) -> tuple[xr.Dataset, xr.DataArray, xr.DataArray]:
    """Open Houston 2013 (IEEE GRSS Data Fusion Contest; University of Houston and NCALM).

    Parameters
    ----------
    directory
        Searched recursively for the files as released (TIFFs and ROI text), or for MATLAB or TIFF
        copies. A copy may have two label sets, or one set and a ``trainpos.npy`` with the 1-based
        (column, row) of each training pixel.
    hsi, lidar, train, test
        Explicit paths, which override the search.

    Returns
    -------
    scene : xarray.Dataset
        The spectra ``(band, y, x)`` and the LiDAR ``(layer, y, x)``.
    train, test : xarray.DataArray
        Disjoint labels ``(y, x)``.
    """
    if directory is not None and not Path(directory).is_dir():
        raise GeohsiError(f"{directory} is not a directory.")
    hsi_source = _find_source("hsi", hsi, directory)
    lidar_source = _find_source("lidar", lidar, directory)
    scene = open_scene(
        hsi_source.path,
        lidar=lidar_source.path,
        variable=hsi_source.variable,
        lidar_variable=lidar_source.variable,
    )

    train_source = _find_source("train", train, directory)
    test_source = _find_source("test", test, directory)
    test_labels = open_labels(test_source.path, like=scene, variable=test_source.variable)
    if train_source.path.suffix.lower() == ".npy":
        train_labels = _select_labels(test_labels, _read_pixel_list(train_source.path, scene))
    else:
        train_labels = open_labels(train_source.path, like=scene, variable=train_source.variable)
    train_labels, test_labels = _assign_class_names([train_labels, test_labels])
    return scene, train_labels, _select_labels(test_labels, ~get_label_mask(train_labels))


def _find_source(role: str, explicit_path: PathLike | None, directory: PathLike | None) -> _Source:
    """Return the source of `role`, from `explicit_path` or else by a search of `directory`."""
    if explicit_path is not None:
        candidates = _list_candidates([Path(explicit_path)], role)
        return _select_candidate(candidates) or _Source(Path(explicit_path))
    paths = [] if directory is None else sorted(Path(directory).rglob("[!.]*"))
    paths = [path for path in paths if path.suffix.lower() in _SUFFIXES]
    candidates = _list_candidates(paths, role)
    if role == "test" and not candidates:
        candidates = _list_candidates(paths, "truth")
    source = _select_candidate(candidates)
    if source is not None:
        return source
    problem = "no file"
    if candidates:
        names = format_list(candidate.path.name for candidate in candidates)
        problem = f"several candidates ({names})"
    raise GeohsiError(f"Found {problem} for Houston's {role} in {directory}. Give its path.")


def _infer_role(name: str) -> str | None:
    name = name.lower().replace("contest", "")  # which contains "test"
    for role, pattern in _ROLE_PATTERNS.items():
        if re.search(pattern, name):
            return role
    return None


def _list_candidates(paths: list[Path], role: str) -> list[_Source]:
    """Return the files, and the variables of MATLAB files, whose names match `role`."""
    candidates = []
    for path in paths:
        is_matlab = path.suffix.lower() == ".mat"
        variables = list_matlab_images(File.from_path(path)) if is_matlab else []
        if len(variables) > 1:
            candidates += [_Source(path, name) for name in variables if _infer_role(name) == role]
        elif _infer_role(path.stem) == role:
            candidates.append(_Source(path))
    return candidates


def _select_candidate(candidates: list[_Source]) -> _Source | None:
    """Return the only candidate. ROI text is preferred, as the release repeats it as a TIFF."""
    roi_files = [source for source in candidates if source.path.suffix.lower() == ".txt"]
    preferred = roi_files or candidates
    return preferred[0] if len(preferred) == 1 else None


def _read_pixel_list(path: Path, scene: xr.Dataset) -> np.ndarray:
    """Return a mask of the pixels in a NumPy file of 1-based (column, row) pairs."""
    mask = np.zeros((scene.sizes["y"], scene.sizes["x"]), dtype=bool)
    with wrap_read_errors(f"{path}, a list of 1-based (column, row) pairs,"):
        columns, rows = np.load(path).astype(np.int64).T - 1
        # Unlike indexing, this raises an error for a negative index.
        mask.flat[np.ravel_multi_index((rows, columns), mask.shape)] = True
    return mask


def _assign_class_names(label_sets: list[xr.DataArray]) -> list[xr.DataArray]:
    """Give unnamed labels the other set's names, or else `CLASSES`: classes are matched by name."""
    named_sets = [labels for labels in label_sets if "class_names" in labels.attrs]
    if named_sets:
        legend = Legend.from_attrs(named_sets[0].attrs)
    else:
        names = dict(enumerate(CLASSES, 1))
        legend = Legend.from_codes(list(names), names)
    results = []
    for labels in label_sets:
        if "class_names" not in labels.attrs:
            labels = labels.assign_attrs(legend.select_codes(labels.class_codes).to_attrs())
        results.append(labels)
    return results


def _select_labels(labels: xr.DataArray, mask: np.ndarray) -> xr.DataArray:
    """Return `labels` with nodata outside `mask`."""
    return labels.copy(data=labels.where(mask, labels.rio.nodata).to_numpy())
