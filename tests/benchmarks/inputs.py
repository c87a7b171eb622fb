"""The input files of the benchmarks, each created once in a cache directory."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import catalogue_jobs
import h5py
import numpy as np
import rasterio
import rasterio.shutil
from affine import Affine
from measuring import run_in_new_process

import geohsi
from geohsi.datasets import open_houston, open_indian_pines, simulate_delivery, simulate_houston

# Rows, columns and bands.
HOUSTON_SIZE, PINES_SIZE, PAVIA_SIZE = (349, 1905, 144), (145, 145, 200), (610, 340, 103)
TEN_HOUSTONS_SIZE = (1104, 6024, 144)
HARVARD_FOREST_SIZE = (116, 106, 358)  # rows, columns and dates

SCENE_FILE, LIDAR_FILE = "simulated_CASI.tif", "simulated_LiDAR.tif"
PAVIA_SCENE_FILE, PAVIA_LABELS_FILE = "pavia.tif", "labels.tif"
FORMATS = {
    "ENVI bsq": {"driver": "ENVI", "interleave": "bsq"},
    "ENVI bil": {"driver": "ENVI", "interleave": "bil"},
    "ENVI bip": {"driver": "ENVI", "interleave": "bip"},
    "deflate GeoTIFF": {"driver": "GTiff", "compress": "deflate", "tiled": True, "predictor": 2},
    "HDF5": {"driver": "HDF5"},
}

_SUFFIXES = {"ENVI": "dat", "GTiff": "tif", "HDF5": "hdf"}
_PAVIA_LABELS_PER_CLASS = 300
_MIN_SIDE = 48


@dataclass(frozen=True)
class InputCache:
    """Each `get_` method returns the path of an input, which it creates on first use.

    Attributes
    ----------
    directory
        Where the inputs are stored.
    data_directory
        Holds the real data, if there is any.
    scale
        A factor on the height and width of the generated inputs.
    """

    directory: Path
    data_directory: Path | None
    scale: float = 1

    def scale_side(self, side):
        return max(round(side * self.scale), _MIN_SIDE)

    def get_scene(self, size):
        """Return the directory of a simulated scene, with its LiDAR and labels."""
        shape, band_count = tuple(map(self.scale_side, size[:2])), size[2]
        name = f"scene{(*shape, band_count)}"
        return self.get_or_create(name, simulate_houston, shape=shape, n_bands=band_count)

    def get_pavia(self):
        """Return a directory with the real Pavia University, repeated to 1220 x 2040 pixels."""
        repeats = [max(round(count * self.scale), 1) for count in (2, 6)]
        source = self.data_directory / "pavia-university.npz"
        return self.get_or_create(f"pavia{repeats}", _write_pavia, source, repeats)

    def get_scene_model(self, scene, network="listnet"):
        return self.get_or_create(f"{scene.name}.{network}", _train_one_epoch, scene, network)

    def get_million_labels(self, scene):
        model = self.get_scene_model(scene, "auto")
        return self.get_or_create(f"{scene.name}.million.tif", _write_million_labels, scene, model)

    def get_pines_model(self):
        return self.get_or_create("pines.listnet", _train_on_pines)

    def get_pines_splits(self):
        """Return the directory of the fixed split of Indian Pines, or None without real data."""
        return self.data_directory and self.data_directory / "indian-pines-splits"

    def get_converted_scene(self, scene, format_name):
        options = FORMATS[format_name]
        file_name = f"scene.{_SUFFIXES[options['driver']]}"
        name = f"{scene.name} {format_name}"
        return self.get_or_create(name, _convert_scene, scene, file_name, options) / file_name

    def get_delivery(self, size):
        """Return a simulated Planet delivery of the given rows, columns and dates."""
        shape, date_count = tuple(map(self.scale_side, size[:2])), size[2]
        name = f"delivery{(*shape, date_count)}"
        return self.get_or_create(name, simulate_delivery, shape=shape, n_days=date_count)

    def get_harvard_forest(self):
        """Return the real Harvard Forest delivery, or else a simulated one of its size."""
        if self.data_directory is None:
            return self.get_delivery(HARVARD_FOREST_SIZE)
        return self.data_directory / "planet-harv"

    def get_catalogue(self, side, suffix):
        side = self.scale_side(side // 2) * 2  # the mask has half the resolution
        name = f"catalogue-{side}-{suffix}"
        return self.get_or_create(name, catalogue_jobs.simulate_catalogue, side, suffix)

    def get_store(self, delivery):
        return self.get_or_create(f"{delivery.name}.zarr", _ingest_delivery, delivery)

    def get_series_model(self, store):
        return self.get_or_create(f"{store.name}.bert", _pretrain_one_epoch, store)

    def get_or_create(self, name, create, *arguments, **options):
        """Return the path of `name`. If it is missing, call ``create(path, ...)`` first."""
        path = self.directory / name
        if not path.exists():
            staging_path = self.prepare_output(path.suffix)
            run_in_new_process(create, staging_path, *arguments, **options)
            staging_path.rename(path)
        return path

    def prepare_output(self, suffix=".tif"):
        """Delete the previous job's output, and return the path for the next one."""
        output_directory = self.directory / "output"
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir(parents=True)
        return output_directory / f"result{suffix}"


def add_input_arguments(parser):
    """Add the command-line options from which an `InputCache` is built."""
    parser.add_argument("--data", type=Path, help="the directory of the real data")
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the inputs")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the inputs' sides")


def _write_pavia(directory, source, repeats):
    """Write the repeated scene, and a random sample of the labels of its first copy."""
    arrays, rng = np.load(source), np.random.default_rng(0)
    truth, spectra = arrays["truth"], np.tile(arrays["spectra"], repeats)
    labels = np.zeros((1, *spectra.shape[1:]), np.uint8)
    for code in np.unique(truth[truth > 0]):
        pixels = rng.permutation(np.argwhere(truth == code))[:_PAVIA_LABELS_PER_CLASS]
        labels[0, pixels[:, 0], pixels[:, 1]] = code
    directory.mkdir()
    transform = Affine(1.3, 0, 500_000, 0, -1.3, 5_000_000)
    for name, array in ((PAVIA_SCENE_FILE, spectra), (PAVIA_LABELS_FILE, labels)):
        count, height, width = array.shape
        profile = "GTiff", width, height, count, "EPSG:32632", transform, array.dtype
        with rasterio.open(directory / name, "w", *profile) as file:
            file.write(array)


def _train_one_epoch(path, directory, network):
    """One epoch suffices, since the speed of a network does not depend on its weights."""
    scene, train, _ = open_houston(directory)
    scene.hsi.fit(train, network=network, epochs=1).save(path)


def _write_million_labels(path, directory, model_path):
    scene, _, _ = open_houston(directory)
    cover = scene.hsi.classify(geohsi.load_model(model_path)).compute()
    is_dropped = np.random.default_rng(0).random(cover.shape) > 1e6 / cover.size
    cover.values[is_dropped] = 0
    geohsi.write_geotiff(cover, path)


def _train_on_pines(path):
    scene, labels = open_indian_pines()
    train, _ = geohsi.split_labels(labels, train=0.07, method="random")
    scene.hsi.fit(train, network="listnet").save(path)


def _ingest_delivery(path, delivery):
    geohsi.write_zarr(geohsi.open_series(delivery), path)


def _pretrain_one_epoch(path, store):
    geohsi.open_series(store).sits.pretrain(pixels=256, epochs=1).save(path)


def _convert_scene(directory, scene, file_name, options):
    directory.mkdir()
    if options["driver"] != "HDF5":
        rasterio.shutil.copy(scene / SCENE_FILE, directory / file_name, **options)
        return
    with rasterio.open(scene / SCENE_FILE) as source:
        cube = np.moveaxis(source.read(), 0, -1)
    chunks = tuple(np.minimum(cube.shape, (100, 23, 27)))
    with h5py.File(directory / file_name, "w") as file:
        dataset = file.create_dataset("cube", data=cube, chunks=chunks, compression="gzip")
        for dimension, name, size in zip(dataset.dims, ("y", "x", "band"), cube.shape, strict=True):
            file[name] = np.arange(size)
            file[name].make_scale(name)
            dimension.attach_scale(file[name])
