"""Replays a request for `nova-saferaces explain`, claiming nothing."""
