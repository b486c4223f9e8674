"""Builds generated C, keeps it in a cache, loads it and calls it."""
