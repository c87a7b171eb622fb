"""Measuring the time and peak memory of a job in a new process, and printing the results.

A job is a function whose first argument is a `Clock`. Only the work inside `with clock():` is
timed. It may return a remark to print.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

HEADER = f"{'':52}{'geohsi':>18}{'baseline':>19}{'ratio':>8}"

_MIN_SAMPLE_COUNT = 5
_MIN_SAMPLING_SECONDS = 3


class Measurement(NamedTuple):
    seconds: float
    gigabytes: float | None = None
    remark: str | None = None

    def __str__(self):
        memory = f"{self.gigabytes:4.2f} GB" if self.gigabytes else ""
        return f"{self.seconds:8.2f} s {memory:7}"


class Clock:
    """Calling it returns a context manager, which stores its wall-clock duration in `seconds`."""

    seconds = None

    @contextmanager
    def __call__(self):
        start = time.perf_counter()
        yield
        self.seconds = time.perf_counter() - start

    def extrapolate(self, step, step_count):
        """Set `seconds` to `step_count` times the median duration of a few calls of `step`."""
        durations = []
        while len(durations) < _MIN_SAMPLE_COUNT or sum(durations) < _MIN_SAMPLING_SECONDS:
            with self():
                step()
            durations.append(self.seconds)
        self.seconds = statistics.median(durations) * step_count


def run_in_new_process(function, *arguments, **options):
    """Return the function's result from a new process, which shares no caches or allocations."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def measure(job, *arguments, **options):
    """Run `job` in a new process, and return its `Measurement`."""
    return run_in_new_process(_run_job, job, *arguments, **options)


def print_row(title, result, baseline=None):
    """Print a measurement, and optionally its baseline and the speed-up over it."""
    line = f"{title:52}{result}"
    remarks = [result.remark]
    if baseline is not None:
        line += f" {baseline}{baseline.seconds / result.seconds:8.2f}"
        remarks.append(baseline.remark and f"baseline {baseline.remark}")
    print(f"{line}  {'; '.join(filter(None, remarks))}".rstrip(), flush=True)


def print_growth(title, small, large):
    """Print the measurements of a job on a small and a large input, and their ratios."""
    time_ratio, memory_ratio = large.seconds / small.seconds, large.gigabytes / small.gigabytes
    ratios = f"time x {time_ratio:.1f}, memory x {memory_ratio:.2f}"
    print(f"{title:52}{small} {large}  {ratios}", flush=True)


def _run_job(job, *arguments, **options):
    clock = Clock()
    remark = job(clock, *arguments, **options)
    return Measurement(clock.seconds, _get_peak_bytes() / 1e9, remark)


def _get_peak_bytes():
    if sys.platform == "linux":  # where `getrusage` includes the peak of the parent process
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
