"""How many more servers fit, and whether a host can be emptied."""
