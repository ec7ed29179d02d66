"""Reads host states, and has Nova filter and weigh copies of them."""
