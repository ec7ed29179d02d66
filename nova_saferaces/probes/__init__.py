"""The races, as black-box checks of any cloud. Start at ``runner.run``."""
