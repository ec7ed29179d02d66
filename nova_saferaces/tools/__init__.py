"""What the nova-saferaces command does."""
