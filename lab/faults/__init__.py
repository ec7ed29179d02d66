"""Load the lab, break parts of it, and check what is left."""
