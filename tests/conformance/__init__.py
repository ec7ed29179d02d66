# Picks eventlet or native threads, which must precede all other imports.
import tests.functional  # noqa: F401
