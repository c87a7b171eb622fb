"""The arguments for bands, calibration and clouds that all readers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.errors import Argument, GeohsiError, build_argument_error, format_list
from ..core.legend import normalize_band_name
from .raster import Raster
from .sensor_table import MaskRule

BandNames = Sequence[str] | Mapping[str, str | int] | None


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `open_series` if `is_series`, and otherwise those of `open_scene`."""

    is_series: bool
    variable: str | None = None
    bands: BandNames = None
    scale: float | None = None
    offset: float | None = None
    cloud: str | None = None
    clear: tuple[int, ...] = ()
    min_confidence: int = 0
    buffer: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.min_confidence <= 100:
            raise build_argument_error("min_confidence", "from 0 to 100", self.min_confidence)
        if self.buffer < 0:
            raise build_argument_error("buffer", "0 or more", self.buffer)
        if bool(self.cloud) != bool(self.clear):
            raise GeohsiError(
                Argument("cloud"),
                " and ",
                Argument("clear"),
                " go together: pass both the name of the cloud mask and its clear values.",
            )
        if isinstance(self.bands, str):
            raise build_argument_error(
                "bands", f"a list of names, such as [{self.bands!r}]", self.bands
            )

    @property
    def mask_rule(self) -> MaskRule | None:
        """The cloud mask that `cloud` and `clear` describe, if they are given."""
        return MaskRule(self.cloud, self.clear) if self.cloud else None

    def reject_arguments(self, *names: str, source: str) -> None:
        """Raise an error if any of the arguments `names` is given, since `source` ignores it."""
        for name in names:
            if getattr(self, name):
                raise GeohsiError(Argument(name, subject=True), f" cannot be applied to {source}.")

    def select_bands(
        self, names: Sequence[str], aliases: Sequence[Sequence[str]] = (), source: object = ""
    ) -> dict[str, int]:
        """Map the result's name of each requested band to its index in `names`.

        Parameters
        ----------
        names
            The bands that the source has. All are selected unless `bands` is given.
        aliases
            The other names of each of those bands.
        source
            What an error calls the source.
        """
        bands = self.bands or names
        requested = bands if isinstance(bands, Mapping) else {name: name for name in bands}
        return {
            name: find_band_index(band, names, aliases, source) for name, band in requested.items()
        }

    def resolve_calibration(
        self, scale: Any, offset: Any, *, is_digital_number: bool, source: str
    ) -> tuple[Any, Any]:
        """Return the source's `scale` and `offset`, each overridden by its argument if given.

        A series must be reflectance, so digital numbers without a scale are an error there.
        """
        if (
            self.is_series
            and self.scale is None
            and is_digital_number
            and np.any(np.equal(scale, 1))
        ):
            raise GeohsiError(
                f"{source} holds integers and no scale to reflectance. Pass the product's ",
                Argument("scale"),
                " and, if it has one, its ",
                Argument("offset"),
                ": reflectance is stored * scale + offset.",
            )
        return self.scale or scale, offset if self.offset is None else self.offset

    def calibrate_raster(self, raster: Raster) -> Raster:
        """Return `raster` with the scale and offset of `resolve_calibration`."""
        scale, offset = self.resolve_calibration(
            raster.gain,
            raster.offset,
            is_digital_number=raster.pixels.dtype.kind != "f",
            source=raster.name,
        )
        return replace(raster, gain=scale, offset=offset)


def find_band_index(
    band: str | int,
    names: Sequence[str],
    aliases: Sequence[Sequence[str]] = (),
    source: object = "",
) -> int:
    """Return the index in `names` of `band`, which is a name, an alias or a number from 1."""
    if isinstance(band, int) and 1 <= band <= len(names):
        return band - 1
    key = normalize_band_name(str(band))
    for index, name in enumerate(names):
        if key == normalize_band_name(name):
            return index
    for index, band_aliases in enumerate(aliases):
        if key in map(normalize_band_name, band_aliases):
            return index
    subject = f"{source} has" if source else "There is"
    raise GeohsiError(f"{subject} no band {band!r}. The bands are: {format_list(names, 20)}.")
