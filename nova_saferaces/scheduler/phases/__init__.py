"""The steps of one scheduling attempt. `driver` runs them in order."""
