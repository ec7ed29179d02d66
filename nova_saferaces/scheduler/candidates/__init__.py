"""Asks placement which providers could take a request."""
