"""Races that need control of processes or messages, and so are not probes.

A scenario is a function that takes a Stage, runs once, and returns an
Observation. The tests and `tools/lab trials` share them.
"""
