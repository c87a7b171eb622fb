"""The options that exclude dates and missed clouds from a series."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..core.errors import GeohsiError

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_PERIOD_PATTERN = re.compile(r"\d{4}(-\d\d){0,2}")

MaskedPeriods = Annotated[
    list[str] | None,
    Option(
        metavar="DATES",
        help="Ignore the values of a day, month or range, such as 2024-07/2024-08. Repeatable.",
    ),
]
Screen = Annotated[
    bool, Option("--screen", help="Also ignore the clouds and shadows that the cloud mask missed.")
]


def build_mask(
    cube: "xr.DataArray", periods: Sequence[str] | None, *, screen: bool, seed: int
) -> "xr.DataArray | None":
    """Return the union of `periods` and, with `screen`, the missed clouds; or None for neither."""
    is_masked = build_date_mask(cube, periods)
    if not screen:
        return is_masked
    is_cloud = cube.sits.screen(mask=is_masked, seed=seed)
    return is_cloud if is_masked is None else is_cloud | is_masked


def build_date_mask(cube: "xr.DataArray", periods: Sequence[str] | None) -> "xr.DataArray | None":
    """Return a boolean ``(time,)`` that is true within any of `periods`, or None without any."""
    is_masked = None
    for period in periods or ():
        start, end = _parse_period(period)
        is_inside = (cube.time >= start) & (cube.time <= end)
        if not is_inside.any():
            raise GeohsiError(f"--mask {period} covers no date of the series.")
        is_masked = is_inside if is_masked is None else is_masked | is_inside
    return is_masked


def _parse_period(text: str) -> tuple["pd.Timestamp", "pd.Timestamp"]:
    """Return the first and the last instant of a day, a month, a year or ``FIRST/LAST``."""
    import pandas as pd

    error = GeohsiError(
        "--mask must be a day, a month, a year or a range such as 2024-07-15/2024-08, "
        f"not {text!r}."
    )
    bounds = text.split("/", 1)
    if not all(_PERIOD_PATTERN.fullmatch(bound) for bound in bounds):
        raise error
    try:
        return pd.Period(bounds[0]).start_time, pd.Period(bounds[-1]).end_time
    except ValueError:
        raise error from None
