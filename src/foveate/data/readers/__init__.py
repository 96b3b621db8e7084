"""Label format readers, one module per format. `registry.FORMATS` lists the readers."""
