"""Reads users' arrays, data files and images into feeds for a model."""
