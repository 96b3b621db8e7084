"""Opening and decoding image files. `foveate.data.image` is the interface."""
