"""The probes themselves, one module to a subject."""
