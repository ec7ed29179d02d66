"""What services tell each other through the API database and RPC."""
