"""Bundled photos for the demos and the export checks. README.md has their credits and licenses."""

from importlib.resources import files

from PIL import Image


def load_sample_photo(name: str) -> Image.Image:
    """Return the photo `name`.jpg of this directory as RGB."""
    with (files(__name__) / f"{name}.jpg").open("rb") as file:
        return Image.open(file).convert("RGB")
