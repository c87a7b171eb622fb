"""The preprocessing of a model of scenes."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ...core.errors import Argument, GeohsiError
from ...grid import get_spatial_coords
from ...grid.halos import EDGE_MODES
from ...grid.tiling import map_tiles
from ...io.raster import MAX_BAND_COUNT
from ...networks.discriminant import Discriminant
from ...networks.recipes import Recipe
from ...networks.registry import NetworkSpec
from ...networks.window_adapter import LAYOUTS, WindowAdapter
from ...runtime.inference import InferenceSession
from ...spectral.band_matching import BandSet
from ...spectral.projection import Projection
from ...spectral.scene import Scene, SceneArrays
from ...spectral.terrain import MAX_GROUND_WINDOW, subtract_ground
from ..custom_modules import wrap_window_module
from ..model import CUSTOM_NETWORK
from ..model_file import ModelRecord, export_weights, require
from ..options import MAX_WINDOW
from ..targets import Target
from .channels import ChannelReader
from .screening import SceneSample, SceneScreening


@dataclass(frozen=True, eq=False)
class ScenePreprocessor:
    """The projections that a model was trained with, and the scene that it expects.

    Attributes
    ----------
    bands
        The bands of the training scene.
    spectra, lidar
        The projections to the network's channels.
    lidar_range
        The minimum and maximum ``(2, layer)`` of the LiDAR layers in use.
    ground_windows
        For each LiDAR layer, the width of the opening that estimates its ground, or 0.
    examples
        Some training spectra ``(band in use, pixel)``.
    is_partial
        Which of the bands in use covered only part of the training scenes.
    window, edge
        The width of the network's windows, and what they hold beyond the scene.
    """

    kind: ClassVar[str] = "scene"
    bands: BandSet
    spectra: Projection
    lidar: Projection | None
    lidar_range: np.ndarray | None
    ground_windows: tuple[int, ...]
    examples: np.ndarray
    is_partial: np.ndarray
    window: int
    edge: str

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """The number of spectral channels and, if there are any, of LiDAR layers."""
        return tuple(len(part) for part in (self.spectra, self.lidar) if part is not None)

    def get_heights(self, scene: SceneArrays) -> da.Array | None:
        """Return the scene's lazy LiDAR layers as the model was trained on them."""
        if not self.ground_windows:
            return None
        if scene.layer_count != len(self.ground_windows):
            raise GeohsiError(
                f"The model was trained with {len(self.ground_windows)} LiDAR layer(s), but the "
                f"scene has {scene.layer_count}. Open it with ",
                Argument("lidar"),
                ".",
            )
        return subtract_ground(scene.lidar, self.ground_windows)

    def screen_scene(self, scene: SceneArrays, *, check: bool) -> tuple[ChannelReader, SceneSample]:
        """Check a sample of any scene, and return the reader of the model's channels from it."""
        height_ranges = {}
        if self.lidar is not None and self.lidar_range is not None:
            height_ranges = dict(zip(self.lidar.bands.tolist(), self.lidar_range.T, strict=True))
        screening = SceneScreening(
            self.bands.match(BandSet.from_scene(scene), self.spectra.bands),
            scene.good_band,
            self.spectra,
            self.examples,
            self.is_partial,
            height_ranges,
            check,
        )
        spectra, examples, sample = screening.adapt_projection(
            scene.spectra, self.get_heights(scene)
        )
        return ChannelReader.from_scene(scene, spectra, self.lidar, examples), sample

    def compute_features(self, source: Scene) -> xr.Dataset:
        scene = SceneArrays.from_xarray(source)
        reader, _ = self.screen_scene(scene, check=False)
        channels = map_tiles(
            compute_channels,
            reader.list_arrays(scene, self.get_heights(scene)),
            reader,
            InferenceSession.from_network(reader.build_projection(), "cpu"),
            tiles=scene.tiles,
            leading=(sum(self.input_sizes),),
        )
        variables = {"spectra": (("band", "y", "x"), channels[: len(self.spectra)])}
        if self.lidar is not None:
            variables["lidar"] = ("layer", "y", "x"), channels[len(self.spectra) :]
        return xr.Dataset(variables, get_spatial_coords(source))

    def build_module(
        self, spec: NetworkSpec, recipe: Recipe, target: Target, layout: str | None
    ) -> tuple[nn.Module, Self]:
        network = spec.build(target.output_count, *self.input_sizes)
        if spec.name == CUSTOM_NETWORK:
            module = wrap_window_module(network, spec.window, self.input_sizes, target, layout)
            return module, self.restrict_to_inputs(module.input_sizes)
        if recipe.initialize is not None:
            network.apply(recipe.initialize)
        return WindowAdapter(network, spec.window, self.input_sizes), replace(
            self, window=spec.window
        )

    def restrict_to_inputs(self, input_sizes: tuple[int, ...]) -> Self:
        """Drop the LiDAR if a network with those inputs takes only the spectra."""
        if sum(input_sizes) == sum(self.input_sizes):
            return self
        return replace(self, lidar=None, lidar_range=None, ground_windows=())

    @torch.no_grad()
    def build_discriminant(self, output_count: int, landmark_count: int) -> Discriminant:
        network = Discriminant(output_count, *self.input_sizes, n_landmarks=landmark_count)
        # Two layers convert components back to the main part of the spectrum, by regression.
        examples, weights = self.examples.astype(np.float64), self.spectra.matrix
        mean, covariance = examples.mean(axis=1), np.atleast_2d(np.cov(examples))
        cross = covariance @ weights.T
        inverse = cross @ np.linalg.pinv(weights @ cross, hermitian=True)
        origin = weights @ -self.spectra.mean
        intercept = mean - inverse @ (weights @ mean + origin)
        std = np.sqrt(np.diag(covariance)).clip(1e-12)
        length = np.full_like(mean, np.hypot(np.linalg.norm(mean), np.linalg.norm(std)))
        for layer, unit, centre in (
            (network.to_bands, std, mean),
            (network.to_spectrum, length, 0),
        ):
            second_moments = covariance + np.outer(mean - centre, mean - centre)
            vectors = np.linalg.eigh(second_moments / np.outer(unit, unit))[1]
            axes = np.zeros((layer.out_features, len(mean)))
            axes[: len(mean)] = vectors.T[::-1][: len(axes)] / unit
            layer.weight.zero_()[:, : len(weights)] = torch.tensor(axes @ inverse)
            layer.bias.copy_(torch.tensor(axes @ (intercept - centre)))
        network.origin.copy_(torch.tensor(origin))
        return network

    def wrap_network(self, network: Any) -> tuple[nn.Module, Self]:
        module = WindowAdapter(network, network.window, self.input_sizes)
        return module, replace(self, window=network.window)

    def augment(self, inputs: Tensor, recipe: Recipe) -> Tensor:
        """Flip and transpose each window ``(N, channel, w, w)``, and add noise to its spectra."""
        coin_flips = torch.rand(3, len(inputs), 1, 1, 1, device=inputs.device) < 0.5
        inputs = torch.where(coin_flips[0], inputs.flip(2), inputs)
        inputs = torch.where(coin_flips[1], inputs.flip(3), inputs)
        inputs = torch.where(coin_flips[2], inputs.mT, inputs)
        spectra = inputs[:, : len(self.spectra)]
        spectra += recipe.pixel_noise * torch.randn(spectra.shape, device=inputs.device)
        spectra += recipe.window_noise * torch.randn(*spectra.shape[:2], 1, 1, device=inputs.device)
        return inputs

    def extract_pixel_features(self, module: Any, inputs: Tensor) -> Tensor:
        """Return the centre pixel of windows, or level 0 of context ``(N, level, channel)``."""
        if inputs.ndim == 3:
            return inputs[:, 0]
        return inputs[:, :, self.window // 2, self.window // 2]

    def extract_estimator_features(self, module: Any, inputs: Tensor) -> Tensor:
        return inputs.flatten(1)

    def summarize(self) -> dict[str, Any]:
        wavelengths = None
        if self.bands.wavelength is not None:
            used = self.bands.wavelength[self.spectra.bands]
            wavelengths = f"{used.min():.0f} to {used.max():.0f} nm"
        heights = ["from the local ground" if w else "as given" for w in self.ground_windows]
        return {
            "window": self.window,
            "bands": self.bands.count,
            "bands_used": len(self.spectra.bands),
            "channels": len(self.spectra),
            "wavelengths": wavelengths,
            "lidar_layers": len(self.ground_windows),
            "heights": heights or None,
        }

    def __str__(self) -> str:
        return f"{self.bands.count} bands{' and LiDAR' if self.ground_windows else ''}"

    def export(self, module: WindowAdapter | None) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings = {
            "band_count": self.bands.count,
            "layer_count": len(self.ground_windows),
            "ground_windows": self.ground_windows,
            "window": self.window,
            "edge": self.edge,
        }
        arrays = {
            "wavelength": self.bands.wavelength,
            "band_numbers": self.bands.numbers,
            "lidar_range": self.lidar_range,
            "examples": self.examples,
            "is_partial": self.is_partial,
        }
        for prefix, projection in (("spectra", self.spectra), ("lidar", self.lidar)):
            if projection is not None:
                arrays |= {f"{prefix}.{name}": array for name, array in vars(projection).items()}
        if module is not None:
            batch_norms = _list_batch_norms(module)
            network_settings = getattr(module.network, "settings", {})
            settings |= {
                "input_sizes": module.input_sizes,
                "norm_epsilon": batch_norms[0].eps if batch_norms else None,
                "layout": module.layout,
                "softmax": module.softmax,
                "network_settings": network_settings if isinstance(network_settings, dict) else {},
            }
            arrays |= export_weights(module.network)
        return settings, {name: array for name, array in arrays.items() if array is not None}

    @classmethod
    def from_record(cls, record: ModelRecord) -> Self:
        settings, arrays = record.settings, record.arrays
        band_count, layer_count = int(settings["band_count"]), int(settings["layer_count"])
        window, edge = settings["window"], settings["edge"]
        ground_windows = tuple(map(int, settings["ground_windows"]))
        require(
            max(band_count, layer_count) <= MAX_BAND_COUNT, f"it has over {MAX_BAND_COUNT:,} bands."
        )
        require(window in range(1, MAX_WINDOW + 1, 2), f"its window of {window} is not valid.")
        require(edge in EDGE_MODES, f"its edge mode {edge!r} is unknown.")
        require(
            len(ground_windows) == layer_count
            and all(0 <= width <= MAX_GROUND_WINDOW for width in ground_windows),
            f"its ground_windows must be {layer_count} widths up to {MAX_GROUND_WINDOW}.",
        )

        def get_array(name: str, *shape: int) -> Any:
            array = arrays.get(name)
            require(array is None or array.shape == shape, f"its {name} must have shape {shape}.")
            return array

        def get_projection(prefix: str, input_count: int) -> Projection:
            projection = Projection(
                *(arrays[f"{prefix}.{n}"] for n in ("bands", "mean", "weights"))
            )
            require(projection.is_valid(input_count), f"its {prefix} arrays are inconsistent.")
            return projection

        spectra = get_projection("spectra", band_count)
        lidar = get_projection("lidar", layer_count) if layer_count else None
        is_partial = get_array("is_partial", len(spectra.bands))
        return cls(
            BandSet(
                band_count,
                get_array("wavelength", band_count),
                get_array("band_numbers", band_count),
            ),
            spectra,
            lidar,
            None if lidar is None else get_array("lidar_range", 2, len(lidar.bands)),
            ground_windows,
            get_array("examples", len(spectra.bands), arrays["examples"].shape[-1]),
            np.zeros(len(spectra.bands), bool) if is_partial is None else is_partial,
            int(window),
            edge,
        )

    def restore_module(
        self, record: ModelRecord, network: NetworkSpec | nn.Module, output_count: int
    ) -> WindowAdapter:
        settings = record.settings
        require(output_count > 1 or "quantity" in settings, "it has no classes.")
        input_sizes = tuple(settings.get("input_sizes", self.input_sizes))
        is_consistent = input_sizes in (self.input_sizes, (sum(self.input_sizes),))
        require(is_consistent, f"its input_sizes {input_sizes} do not match its projections.")
        if isinstance(network, nn.Module):
            layout, softmax = settings.get("layout", "NCHW"), bool(settings.get("softmax"))
            require(layout in LAYOUTS, f"its layout {layout!r} is unknown.")
            restored = record.load_weights(copy.deepcopy(network).cpu().float())
            return WindowAdapter(restored, self.window, input_sizes, layout, softmax=softmax).eval()
        build = partial(network.build, output_count, *input_sizes, **settings["network_settings"])
        restored = record.build_module(build)
        expected_window = getattr(restored, "window", network.window)
        require(self.window == expected_window, f"its window must be {expected_window}.")
        for batch_norm in _list_batch_norms(restored):
            batch_norm.eps = float(settings["norm_epsilon"])
        return WindowAdapter(restored, self.window, input_sizes).eval()


def compute_channels(
    tiles: list[np.ndarray], reader: ChannelReader, session: InferenceSession
) -> np.ndarray:
    """Return the channels ``(channel, y, x)`` of a tile, with 0 for nodata."""
    return session.run(lambda project, *inputs: project(*inputs), *reader.prepare_tile(tiles))


def _list_batch_norms(network: nn.Module) -> list[Any]:
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    return [module for module in network.modules() if isinstance(module, kinds)]
