"""Judge a run. Nothing in this package touches the cloud."""
