"""Pascal VOC: JPEGImages/, Annotations/ and ImageSets/Main/."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from foveate.data.dataset import Dataset, Sample
from foveate.data.split_names import TRAINVAL
from foveate.data.writers.annotations import (
    clip_boxes,
    convert_tags_to_boxes,
    get_image_size,
    round_coordinate,
)
from foveate.data.writers.data_loss import (
    DataLoss,
    DataLossCounts,
    count_box_flags,
    count_class_list_losses,
    count_grouped_samples,
    count_image_ids,
)
from foveate.data.writers.images import assign_file_names, copy_image_files, sanitize_stem
from foveate.data.writers.xml_documents import append_fields, check_xml_class_names, encode_xml


def write_directory(dataset: Dataset, directory: Path, losses: DataLossCounts) -> None:
    dataset = clip_boxes(convert_tags_to_boxes(dataset, losses), losses)
    classes = {box.class_name for sample in dataset.samples for box in sample.boxes or ()}
    check_xml_class_names(sorted(classes))
    # The development kit splits each line of an image set at whitespace.
    file_names = [*map(Path, assign_file_names(dataset.paths, losses, allow_spaces=False))]
    losses.update(count_class_list_losses(dataset, classes))
    losses[DataLoss.CROWD_FLAGS] += count_box_flags(dataset.samples)[DataLoss.CROWD_FLAGS]
    losses[DataLoss.IMAGE_IDS] += count_image_ids(dataset.samples)
    losses[DataLoss.GROUPS] += count_grouped_samples(dataset.samples)
    losses[DataLoss.UNSUPPORTED_IMAGES] += sum(name.suffix != ".jpg" for name in file_names)

    (directory / "Annotations").mkdir()
    for sample, name in zip(dataset.samples, file_names, strict=True):
        (directory / "Annotations" / f"{name.stem}.xml").write_bytes(
            _encode_annotation(sample, name)
        )
    _write_image_sets(dataset, file_names, directory / "ImageSets" / "Main", losses)
    copy_image_files(dataset.paths, [directory / "JPEGImages" / name for name in file_names])


def _write_image_sets(
    dataset: Dataset, file_names: list[Path], directory: Path, losses: DataLossCounts
) -> None:
    lines_by_split = defaultdict(list)
    for sample, name in zip(dataset.samples, file_names, strict=True):
        splits = {sanitize_stem(split).lower() for split in sample.splits}
        losses[DataLoss.SPLITS] += splits != sample.splits
        for split in splits:
            lines_by_split[split].append(f"{name.stem}\n")
    if not lines_by_split:  # VOC loaders find the images through an image set.
        lines_by_split[TRAINVAL] = [f"{name.stem}\n" for name in file_names]
        losses[DataLoss.ADDED_SPLITS] += len(file_names)
    directory.mkdir(parents=True)
    for split, lines in lines_by_split.items():
        (directory / f"{split}.txt").write_text("".join(lines), "utf-8", newline="\n")


def _encode_annotation(sample: Sample, file_name: Path) -> bytes:
    width, height = get_image_size(sample)
    root = Element("annotation")
    append_fields(root, folder="JPEGImages", filename=file_name)
    append_fields(SubElement(root, "size"), width=width, height=height, depth=3)
    append_fields(root, segmented=0)
    for box in sample.boxes or ():
        element = SubElement(root, "object")
        # The development kit requires pose and truncated.
        append_fields(element, name=box.class_name, pose="Unspecified", truncated=0)
        append_fields(element, difficult=int(box.difficult))
        # VOC counts pixels from 1 and includes both ends.
        x1, y1, x2, y2 = box.xyxy
        xmin, ymin, xmax, ymax = map(round_coordinate, (x1 + 1, y1 + 1, x2, y2))
        append_fields(SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    return encode_xml(root)
