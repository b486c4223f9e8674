"""Streaming, for `--optimize memory`: runs of layers advance together, a band of rows at a time."""
