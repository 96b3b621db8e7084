"""The `LabelSource` of labels that are not in a file."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from foveate.data.image import ImageLoader
from foveate.data.labels.options import ReadOptions
from foveate.data.labels.source import LabelSource
from foveate.data.memory.images import copy_images
from foveate.data.memory.store import ImageStore
from foveate.errors import FoveateError


class MemorySource(LabelSource):
    """Resolves the names of stored images, and of files.

    A file name is relative to the working directory. Only `options.images` is ever searched.
    """

    def __init__(self, name: str, options: ReadOptions, image_loader: ImageLoader) -> None:
        super().__init__(Path(name), options)
        self.path, self.is_directory = Path(name), False
        if not options.images:
            self.list_images = cache(lambda _: [])
        self._store = ImageStore(image_loader)
        self._stored_paths: dict[str, Path] = {}

    def store_image(self, image: Any, index: int) -> str:
        """Store one in-memory image, and return the name that refers to it."""
        if len(images := list(copy_images(image))) != 1:
            raise FoveateError(f"image {index}", "is a batch", "Pass one image for each label")
        path = self._store.add_image(images[0], index)
        self._stored_paths[str(path)] = path
        return str(path)

    def resolve_images(
        self, names_by_file: Mapping[Path, Iterable[str]]
    ) -> dict[Path, dict[str, Path]]:
        return {
            file: {name: self._stored_paths.get(name, path) for name, path in paths.items()}
            for file, paths in super().resolve_images(names_by_file).items()
        }
