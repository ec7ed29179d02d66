"""The founding races, run on stock and protected Nova in process."""
