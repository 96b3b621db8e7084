"""Utilities of the format readers: locating and parsing label files, and resolving image names."""
