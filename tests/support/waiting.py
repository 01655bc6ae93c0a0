"""Polling for a condition that another thread or process brings about."""

import time
from contextlib import suppress

import psutil


def wait_until(condition, timeout=60):
    """Returns the first true value of `condition()`, or fails after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.002)
    return value


def has_exited(pid):
    """Returns whether the process has ended, whether or not it has been reaped."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
