"""What `nova-saferaces status` finds out. It changes nothing."""
