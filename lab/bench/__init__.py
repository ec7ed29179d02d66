"""Stock and protected scheduling, timed in turn on synthetic hosts."""
