"""The result of `foveate.embed`, and its .npz file."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from foveate.console import logger
from foveate.engine.image_summary import FileSummaries
from foveate.errors import FoveateError
from foveate.files import check_replaceable, check_writable, replace_atomically


class FileEmbeddings(NamedTuple):
    """The paths of N `images`, and their unit `embeddings` [N, D]."""

    images: list[str]
    embeddings: NDArray[np.float32]

    @classmethod
    def from_summaries(cls, files: FileSummaries) -> Self:
        return cls(list(map(str, files.paths)), files.summary.embeddings.float().numpy())

    def save(self, path: Path) -> None:
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, images=self.images, embeddings=self.embeddings)
        count, size = self.embeddings.shape
        logger.info(f"Wrote {count} embeddings of {size} dimensions to {path}.")


def check_embeddings_path(path: Path, overwrite: bool, input_paths: Iterable[Path]) -> None:
    if path.suffix.lower() != ".npz" or path.is_dir():
        raise FoveateError(path, "is not an .npz file path", "Pass a file name that ends in .npz")
    check_replaceable([path], overwrite, input_paths)
    check_writable(path, path.parent, "--out")
