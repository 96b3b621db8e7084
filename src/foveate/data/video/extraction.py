"""Saving the frames that have pre-labels as image files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from foveate.data.prelabel import Prelabel
from foveate.data.video.frames import VideoReader
from foveate.data.writers.images import sanitize_stem

_JPEG_QUALITY = 95


def extract_frames(prelabels: Iterable[Prelabel], directory: Path) -> Iterator[Prelabel]:
    """Yield `prelabels`, with each frame replaced by a new file STEM_INDEX.jpg in `directory`."""
    video_numbers: dict[str, int] = {}
    for path, group in groupby(prelabels, lambda prelabel: prelabel.image or ""):
        reader, stem = VideoReader(path), sanitize_stem(Path(path).stem)
        for prelabel in group:
            if prelabel.frame_index is None:
                yield prelabel
                continue
            # Equal file names are later told apart by the name of their directory.
            number = video_numbers.setdefault(path, len(video_numbers))
            parent = directory / str(number) / Path(path).resolve().parent.name
            parent.mkdir(parents=True, exist_ok=True)
            frame_path = parent / f"{stem}_{prelabel.frame_index:06}.jpg"
            image, _ = reader.read_frame(prelabel.frame_index).to_image()
            image.save(frame_path, quality=_JPEG_QUALITY)
            yield replace(prelabel, image=str(frame_path), frame_index=None)
