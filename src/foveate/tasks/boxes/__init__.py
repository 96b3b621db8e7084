"""The postprocessing that `detect` and `dedupe` share: from raw boxes to one for each object."""
