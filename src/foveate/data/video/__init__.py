"""Video files as sources of images, through PyAV."""
