"""Runs a test's work in a process with a cap on memory and processor time, so that a missing bound fails the test."""

import multiprocessing
import resource
import signal
from concurrent.futures import ProcessPoolExecutor

HANG_SECONDS = 120


def capped(function, *args, megabytes=400, cpu_seconds=20):
    """Gives what `function(*args)` returns, or raises what it raises. It must be defined at the top of a module."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_caps, (megabytes, cpu_seconds)) as pool:
        return pool.submit(function, *args).result()


def _set_caps(megabytes, cpu_seconds):
    resource.setrlimit(resource.RLIMIT_DATA, (megabytes << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds,) * 2)
    signal.alarm(HANG_SECONDS)
