"""Finishes what crashes and outages left undone."""
