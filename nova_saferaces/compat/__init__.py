"""What of Nova's the plugin replaces or relies on, and how releases differ."""
