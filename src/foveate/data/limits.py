"""Input size limits. Each is far above real use, and is documented in docs/data.md."""

MAX_PIXEL_COUNT = 500_000_000
MAX_FRAME_PIXEL_COUNT = 70_000_000
"""The limit for a video frame, of which about a hundred are in memory. 8K has 33 million."""
MAX_RASTER_BYTES = 4 * 2**30
"""The maximum size of the decoded samples of one TIFF."""
MAX_BAND_COUNT = 512
MAX_LABEL_BYTES = 2 * 2**30
"""The maximum size of one label file, after decompression."""
MAX_YAML_LENGTH = 4_000_000
"""The maximum character count of a YAML file. YAML parses 100 times slower than other formats."""
MAX_YAML_ALIAS_COUNT = 1000
MAX_NESTING_DEPTH = 100
MAX_CANDIDATE_COUNT = 20_000_000
MAX_COORDINATE = 1e9
