"""Dask's active scheduler, and process-wide settings that concurrent tasks share."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import dask.threaded
from dask.base import get_scheduler
from threadpoolctl import ThreadpoolController

ContextFactory = Callable[[], AbstractContextManager[Any]]


def get_active_scheduler() -> Any:
    """Return Dask's `get` function, without the slow import of `distributed` if it is unused."""
    is_configured = "distributed" in sys.modules or dask.config.get("scheduler", None)
    return (get_scheduler() if is_configured else None) or dask.threaded.get


def get_active_client() -> Any:
    """Return the synchronous dask.distributed client that will compute, or None."""
    owner = getattr(get_active_scheduler(), "__self__", None)
    return None if getattr(owner, "asynchronous", True) else owner


def share_between_threads(create_context: ContextFactory) -> ContextFactory:
    """Decorate a context manager so that the first thread enters it and the last one exits it."""
    lock, stack = threading.Lock(), ExitStack()
    thread_count, value = 0, None

    @contextmanager
    def enter_shared_context() -> Iterator[Any]:
        nonlocal thread_count, value
        with lock:
            if thread_count == 0:
                value = stack.enter_context(create_context())
            thread_count += 1
        try:
            yield value
        finally:
            with lock:
                thread_count -= 1
                if thread_count == 0:
                    stack.close()

    return enter_shared_context


@share_between_threads
def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread, because Dask already runs a task on each core."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
