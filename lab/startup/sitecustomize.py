"""Run by Python as each of the lab's services starts, but the schedulers."""

import gc

# At the default, collections take much of the time that a service runs.
gc.set_threshold(50_000)
