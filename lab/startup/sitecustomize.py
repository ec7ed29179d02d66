"""Run by Python as each of the lab's services starts, but the schedulers."""

import datetime
import functools
import gc
import os
import time

# At the default, collections take much of the time that a service runs.
gc.set_threshold(50_000)


def _skew_clock(seconds: float) -> None:
    """Nova reads these two. libfaketime would break Python's sleeps."""
    from oslo_utils import timeutils

    real_time, real_utcnow = time.time, timeutils.utcnow

    @functools.wraps(real_utcnow)
    def utcnow(with_timezone: bool = False) -> datetime.datetime:
        return real_utcnow(with_timezone) + datetime.timedelta(seconds=seconds)

    time.time = lambda: real_time() + seconds
    timeutils.utcnow = utcnow


if 'LAB_CLOCK_SKEW' in os.environ:
    _skew_clock(float(os.environ['LAB_CLOCK_SKEW']))
