"""Writing a model's results as pre-labels for a labeling tool or a photo manager."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from foveate.data.conversion import ConversionResult, check_output_suffix, report_output
from foveate.data.dataset import Box, Dataset, Sample
from foveate.data.file_search import is_video_file
from foveate.data.inputs import StrPath
from foveate.data.prelabel import Prelabel
from foveate.data.video.extraction import extract_frames
from foveate.data.writers import WRITERS, class_directories, cvat, label_studio
from foveate.data.writers.annotations import clip_box
from foveate.data.writers.data_loss import DataLoss, DataLossCounts
from foveate.data.writers.output import (
    check_inputs_outside_output,
    check_output_path,
    stage_directory,
    stage_file,
)
from foveate.data.writers.xml_documents import check_xml_class_names
from foveate.data.writers.xmp import SidecarWriter
from foveate.errors import FoveateError

PRELABEL_FORMATS = ("coco", "yolo", "voc", "cvat", "label-studio", "xmp", "directories")
_XML_FORMATS = ("voc", "cvat", "label-studio", "xmp")
# Predictions have no splits to preserve, and their model keeps the class list.
_UNREPORTED_LOSSES = DataLoss.ADDED_SPLITS, DataLoss.CLASS_ORDER, DataLoss.UNUSED_CLASSES


def write_prelabels(
    results: Iterable[Any],
    format: str,
    out: StrPath,
    *,
    overwrite: bool = False,
    link: bool = False,
    merge: bool = False,
    stem_sidecars: bool = False,
) -> ConversionResult:
    """Write the `results` of `model.predict` as pre-labels. Unreadable images are omitted.

    `out` is checked before the first result is requested. The images are never modified.
    A video's frames are saved as JPEG files.

    Args:
        format: One of `PRELABEL_FORMATS`.
        out: A directory, for the labels and copies of the images. "coco" also takes a .json file,
            which refers to the original images. "xmp" writes only sidecars.
        overwrite: Replace an earlier output.
        link: In "directories", create symbolic links instead of copies.
        merge: In "xmp", add the keywords to existing sidecars.
        stem_sidecars: In "xmp", name the sidecar of a.jpg a.xmp instead of a.jpg.xmp.
    """
    output = PrelabelOutput(format, Path(out), overwrite, link, merge, stem_sidecars)
    output.check_destination()
    failed_paths, prelabels = [], []
    all_results: Iterable[Any] = [results] if hasattr(results, "to_prelabel") else results
    for result in all_results:
        if hasattr(result, "error"):
            failed_paths.append(Path(result.image or ""))
        else:
            prelabels.append(result.to_prelabel())
    return output.write_prelabels(prelabels, failed_paths)


@dataclass(frozen=True)
class PrelabelOutput:
    """A destination of pre-labels. The fields are the arguments of `write_prelabels`."""

    format: str
    path: Path
    overwrite: bool = False
    link: bool = False
    merge: bool = False
    stem_sidecars: bool = False

    def __post_init__(self) -> None:
        if self.format not in PRELABEL_FORMATS:
            remedy = f"Use one of {', '.join(PRELABEL_FORMATS)}"
            raise FoveateError("--format", f"{self.format!r} is unknown", remedy)
        for flag, is_set, required_format in (
            ("--link", self.link, "directories"),
            ("--merge", self.merge, "xmp"),
            ("--stem-sidecars", self.stem_sidecars, "xmp"),
        ):
            if is_set and self.format != required_format:
                raise FoveateError(flag, f"needs --format {required_format}", f"Remove {flag}")
        check_output_suffix(self.path, self.format)

    @property
    def is_directory(self) -> bool:
        return self.path.suffix.lower() != ".json"

    def check_destination(
        self, input_paths: Collection[Path] = (), classes: Iterable[str] = ()
    ) -> None:
        """Raise unless pre-labels of these images and `classes` can be written."""
        copies_images = self.is_directory and self.format != "xmp" and not self.link
        if not copies_images and (video := next(filter(is_video_file, input_paths), None)):
            cause = "is a video, whose frames have no files for this output to refer to"
            raise FoveateError(video, cause, "Write a directory with copies of the images")
        if self.format in _XML_FORMATS:
            check_xml_class_names(classes)
        if self.format == "xmp":
            self._sidecar_writer.check_sidecars(input_paths)
        else:
            check_inputs_outside_output(self.path, input_paths)
            check_output_path(self.path, self.is_directory, self.overwrite)

    def write_prelabels(
        self, prelabels: Iterable[Prelabel], failed_paths: Sequence[Path] = ()
    ) -> ConversionResult:
        """Write `prelabels`. `failed_paths` are the inputs that could not be read."""
        prelabels = list(prelabels)
        if not prelabels:
            cause, remedy = "has no result to hold", "Pass at least one readable image"
            raise FoveateError(self.path, cause, remedy)
        class_lists = dict.fromkeys(prelabel.classes for prelabel in prelabels)
        classes = tuple(dict.fromkeys(name for names in class_lists for name in names))
        self.check_destination({*map(_get_path, prelabels), *failed_paths}, classes)
        losses = DataLossCounts({DataLoss.UNREADABLE_IMAGES: len(failed_paths)})
        prelabels = [_clip_labels(prelabel, losses) for prelabel in prelabels]
        if self.format == "xmp":
            self._sidecar_writer.write_sidecars(_index_by_path(prelabels), failed_paths)
        else:
            with (
                (stage_directory if self.is_directory else stage_file)(self.path) as path,
                TemporaryDirectory(dir=path.parent) as frame_directory,
            ):
                prelabels = list(extract_frames(prelabels, Path(frame_directory)))
                self._write_labels(_index_by_path(prelabels), classes, path, losses)
        for loss in _UNREPORTED_LOSSES:
            del losses[loss]
        return report_output(self.path, len(_index_by_path(prelabels)), losses)

    @property
    def _sidecar_writer(self) -> SidecarWriter:
        return SidecarWriter(self.path, self.overwrite, self.merge, self.stem_sidecars)

    def _write_labels(
        self,
        prelabels: Mapping[Path, Prelabel],
        classes: tuple[str, ...],
        path: Path,
        losses: DataLossCounts,
    ) -> None:
        match self.format:
            case "cvat":
                cvat.write_directory(prelabels, classes, path, losses)
            case "label-studio":
                url_directory = self.path.resolve().name
                label_studio.write_directory(prelabels, classes, path, losses, url_directory)
            case "directories":
                class_directories.write_directory(prelabels, classes, path, losses, self.link)
            case _:
                writer = WRITERS[self.format]
                write_dataset = writer.write_directory if self.is_directory else writer.write_file
                assert write_dataset
                samples = tuple(map(_create_sample, prelabels, prelabels.values()))
                write_dataset(Dataset(self.path, "predictions", classes, samples), path, losses)


def _get_path(prelabel: Prelabel) -> Path:
    if prelabel.image is None:
        remedy = "Save the image, and predict on its path"
        raise FoveateError("an image in memory", "has no file for pre-labels to name", remedy)
    return Path(prelabel.image)


def _index_by_path(prelabels: Iterable[Prelabel]) -> dict[Path, Prelabel]:
    return {_get_path(prelabel): prelabel for prelabel in prelabels}


def _clip_labels(prelabel: Prelabel, losses: DataLossCounts) -> Prelabel:
    if prelabel.kind != "boxes":
        return prelabel
    labels = tuple(
        label._replace(box=box.xyxy)
        for label in prelabel.labels
        if (box := clip_box(Box(label.name, label.box), (prelabel.width, prelabel.height), losses))
    )
    return replace(prelabel, labels=labels)


def _create_sample(path: Path, prelabel: Prelabel) -> Sample:
    boxes = tuple(Box(label.name, label.box) for label in prelabel.labels)
    return Sample(
        path,
        frozenset(prelabel.names),
        boxes=boxes if prelabel.kind == "boxes" else None,
        size=(prelabel.width, prelabel.height),
    )
