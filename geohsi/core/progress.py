"""Progress bars, which are drawn only on a terminal or in a notebook."""

import sys
from typing import Any

_DELAY_SECONDS = 1.0  # shorter jobs draw no bar
_BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar}| {elapsed}, {remaining} left{postfix}"


def create_progress_bar(title: str, total: int, *, enabled: bool = True, done: int = 0) -> Any:
    """Return a tqdm bar on stderr for `total` steps, of which `done` are complete."""
    from tqdm import tqdm

    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        disable=not (enabled and is_interactive),
        delay=_DELAY_SECONDS,
        smoothing=0.05,
        bar_format=_BAR_FORMAT,
    )
