"""The reported races, run on stock and protected Nova in process."""
