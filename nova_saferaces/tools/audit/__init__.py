"""Finds drift between Nova and placement, and mends what is provable."""
