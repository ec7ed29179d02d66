"""Reads and writes placement and the cells' databases."""
