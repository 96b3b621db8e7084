"""Pre-labels as CVAT for images 1.1: annotations.xml, the task's label list, and images/."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from foveate.data.prelabel import Prelabel
from foveate.data.readers.cvat import PRELABEL_ATTRIBUTES
from foveate.data.writers.annotations import round_coordinate
from foveate.data.writers.data_loss import DataLossCounts
from foveate.data.writers.images import assign_file_names, copy_image_files
from foveate.data.writers.xml_documents import append_element, append_fields, encode_xml


def write_directory(
    prelabels: Mapping[Path, Prelabel],
    classes: Sequence[str],
    directory: Path,
    losses: DataLossCounts,
) -> None:
    file_names = assign_file_names(list(prelabels), losses)
    has_boxes = any(prelabel.kind == "boxes" for prelabel in prelabels.values())
    label_type = "rectangle" if has_boxes else "tag"
    root = Element("annotations", PRELABEL_ATTRIBUTES)
    append_fields(root, version="1.1")
    labels_element = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
    for name in classes:
        append_fields(SubElement(labels_element, "label"), name=name, type=label_type)
    # If a name matches no frame, CVAT takes `id` as an index into the frames, sorted by name.
    prelabels_by_name = dict(zip(file_names, prelabels.values(), strict=True))
    for index, file_name in enumerate(sorted(file_names)):
        _append_image(root, index, file_name, prelabels_by_name[file_name])
    (directory / "annotations.xml").write_bytes(encode_xml(root))

    # CVAT rejects annotations whose labels the task lacks. Its raw label editor takes this list.
    labels = [{"name": name, "type": label_type, "attributes": []} for name in classes]
    (directory / "task-labels.json").write_text(json.dumps(labels, indent=2))
    copy_image_files(list(prelabels), [directory / "images" / name for name in file_names])


def _append_image(root: Element, index: int, file_name: str, prelabel: Prelabel) -> None:
    size = {"width": prelabel.width, "height": prelabel.height}
    image = append_element(root, "image", id=index, name=file_name, **size)
    for label in prelabel.labels:
        if prelabel.kind == "boxes":
            corner_names = "xtl", "ytl", "xbr", "ybr"
            corners = dict(zip(corner_names, map(round_coordinate, label.box), strict=True))
            append_element(image, "box", label=label.name, source="auto", occluded=0, **corners)
        else:
            append_element(image, "tag", label=label.name, source="auto")
