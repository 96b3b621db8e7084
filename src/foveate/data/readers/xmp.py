"""XMP sidecars, named a.jpg.xmp or a.xmp. Their keywords are image-level labels."""

from pathlib import Path

from foveate.data.dataset import Dataset, Sample
from foveate.data.labels.source import LabelSource
from foveate.data.names import normalize_class_name
from foveate.data.xmp_keywords import SUBJECT, XmpPacket


def find_files(source: LabelSource) -> list[Path]:
    return source.find_files(".xmp")


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    samples = []
    for file in files:
        packet = XmpPacket(file, source.read_text(file))
        # A sidecar without the property holds only edits or a rating, so it is not a negative.
        if packet.has_property(SUBJECT):
            tags = frozenset(filter(None, map(normalize_class_name, packet.get_keywords())))
            samples.append(Sample(source.resolve_sidecar_image(file, file.stem), tags))
    classes = tuple(sorted({tag for sample in samples for tag in sample.tags}))
    return Dataset(source.path, "XMP sidecars", classes, tuple(samples))
