"""What the scheduler and the conductor both need to know about claims."""
