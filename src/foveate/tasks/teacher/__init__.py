"""Labeling images from class names with SigLIP 2, for `tag` and `classify`."""
