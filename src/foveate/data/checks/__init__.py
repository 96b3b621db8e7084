"""Checks of a data set's labels and images, for `foveate check` and before training."""
