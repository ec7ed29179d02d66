"""Shadow mode: Nova decides, and the plugin says what it would have done."""
