"""CVAT for images: one XML file for a task or a project, or one for each split."""

import re
from bisect import bisect_right
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from foveate.data.dataset import Box, Dataset
from foveate.data.labels.documents import parse_xml
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.names import normalize_class_name
from foveate.data.readers.boxes import (
    Point,
    compute_bounding_box,
    compute_ellipse_bounds,
    compute_rectangle_corners,
    parse_declared_size,
)
from foveate.data.readers.image_annotations import (
    ImageAnnotations,
    build_annotated_dataset,
    drop_unannotated_frames,
)
from foveate.data.readers.tables.booleans import is_true
from foveate.data.readers.xml_values import (
    get_element_text,
    parse_attribute_number,
    parse_element_number,
)
from foveate.errors import FoveateError

PRELABEL_ATTRIBUTES = {"generator": "foveate"}
"""The root attributes of pre-labels. CVAT ignores them, and its exports lack them."""

_ROOT_TAG = re.compile(rb"<(\w+:)?annotations[\s>]")
_FRAME_STEP = re.compile(r"step=([1-9]\d{0,8})")


def find_files(source: LabelSource) -> list[Path]:
    files = source.find_files(".xml", ".xml.gz")
    return source.require_one_file_per_split(
        [file for file in files if _ROOT_TAG.search(read_leading_bytes(file))]
    )


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    jobs: list[list[ImageAnnotations]] = []
    declared_classes: list[str] = []
    for file in files:
        root = parse_xml(file, source.read_text(file))
        if root.find("track") is not None:
            cause = "contains video <track> elements, not <image> annotations"
            raise FoveateError(file, cause, "Export the task as 'CVAT for images', with its images")
        label_elements = root.iterfind("meta/*/labels/label")
        # The joints of a skeleton are labels too, with the skeleton as their parent.
        declared_classes += [
            get_element_text(label, "name")
            for label in label_elements
            if not get_element_text(label, "parent")
        ]
        jobs += [
            [_read_image_annotations(source, file, image) for image in job]
            for job in _group_images_by_job(file, root)
        ]
    images, diagnostics = drop_unannotated_frames(source, jobs)
    return build_annotated_dataset(
        source, "CVAT", images, map(normalize_class_name, declared_classes), diagnostics
    )


def _group_images_by_job(file: Path, root: Element) -> list[list[Element]]:
    """Return the <image> elements of each job, in frame order. A task's jobs are its <segment>s."""
    if root.attrib == PRELABEL_ATTRIBUTES:  # A model has seen every image, so none is dropped.
        return [[image] for image in root.iterfind("image")]
    images_by_task = defaultdict(list)
    jobs = []
    for image in root.iterfind("image"):
        if image.get("id", "").strip().isdecimal():
            images_by_task[image.get("task_id", "").strip()].append(image)
        else:  # CVAT numbers every frame, so an <image> without an id comes from a converter.
            jobs.append([image])
    tasks_by_id = {
        get_element_text(task, "id"): task for task in root.iterfind("meta/project/tasks/task")
    }
    for task_id, images in images_by_task.items():
        task = tasks_by_id.get(task_id, root.find("meta/task"))
        segments = [] if task is None else task.findall("segments/segment")
        start_frames = sorted(
            parse_element_number(file, segment, "start", 0) for segment in segments
        )
        step_match = _FRAME_STEP.search(
            "" if task is None else get_element_text(task, "frame_filter")
        )
        frame_step = int(step_match[1]) if step_match else 1
        frame_ids = {image: parse_attribute_number(str(file), image, "id") for image in images}
        first_id = min(frame_ids.values())
        images_by_job = defaultdict(list)
        for image in sorted(images, key=frame_ids.__getitem__):
            frame_index = (frame_ids[image] - first_id) // frame_step
            images_by_job[bisect_right(start_frames, frame_index)].append(image)
        jobs += images_by_job.values()
    return jobs


def _read_image_annotations(source: LabelSource, file: Path, image: Element) -> ImageAnnotations:
    name, subset = image.get("name", "").strip(), image.get("subset", "").strip()
    if not name:
        raise FoveateError(
            file, "has an <image> with no name", "Set 'name' to the image's file name"
        )
    location = f"{file}, image {name}"
    # A project keeps each subset's images in a separate directory, and file names can repeat.
    subset_path = f"{subset}/{name}"
    has_directory = _has_subset_directory(source, subset) and not name.startswith(f"{subset}/")
    is_in_subset_directory = subset and (
        has_directory or source.find_matching_images(subset_path, file)
    )
    is_split = subset.lower() not in ("", "default")
    annotations = ImageAnnotations(
        source.resolve_image(subset_path if is_in_subset_directory else name, file),
        frozenset([subset.lower()]) if is_split else source.infer_splits_from_name(file),
        parse_declared_size(
            *(parse_attribute_number(location, image, key, 0) for key in ("width", "height"))
        ),
    )
    for shape in image:
        label = normalize_class_name(shape.get("label", ""))
        if label and shape.tag == "tag":
            annotations.tags.add(label)
        elif label and (points := _compute_shape_points(location, shape)) is not None:
            flags = _read_checked_attributes(shape)
            is_crowd = not flags.isdisjoint(("iscrowd", "is_crowd", "crowd"))
            box = Box(label, compute_bounding_box(location, points), "difficult" in flags, is_crowd)
            annotations.boxes.append(box)
        else:
            annotations.skipped_shapes.append(shape.tag)
    return annotations


def _read_checked_attributes(shape: Element) -> set[str]:
    """Return the lowercase names of the attributes of `shape` whose value is true."""
    attributes = shape.iterfind("attribute")
    return {
        attribute.get("name", "").strip().lower()
        for attribute in attributes
        if is_true(get_element_text(attribute, "."))
    }


def _has_subset_directory(source: LabelSource, subset: str) -> bool:
    """Whether an image directory is named `subset`. If so, only its images may be matched."""
    return subset in source.read_cached(
        _list_image_directory_names, source.image_directory or source.root
    )


def _list_image_directory_names(source: LabelSource, root: Path) -> set[str]:
    return {name for path in source.list_images(root) for name in path.parts[len(root.parts) : -1]}


def _compute_shape_points(location: str, shape: Element) -> list[Point] | None:
    """Return points whose bounding box is that of `shape`, or None if it has no area."""

    def parse_numbers(*names: str) -> list[float]:
        return [parse_attribute_number(location, shape, name) for name in names]

    degrees = parse_attribute_number(location, shape, "rotation", 0)
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = parse_numbers("xtl", "ytl", "xbr", "ybr")
            return compute_rectangle_corners(
                (x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2)
            )
        case "ellipse":
            x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
            return compute_ellipse_bounds((x, y), (radius_x, radius_y), degrees)
        case "mask":
            x, y, width, height = parse_numbers("left", "top", "width", "height")
            return [(x, y), (x + width, y + height)]
        case "cuboid":
            corner_keys = [(f"x{c}{n}", f"y{c}{n}") for c in ("tl", "tr", "bl", "br") for n in "12"]
            return [(x, y) for x, y in (parse_numbers(*names) for names in corner_keys)]
        case "polygon":
            return _parse_polygon(location, shape.get("points", ""))
    return None


def _parse_polygon(location: str, text: str) -> list[Point]:
    try:
        pairs = (pair.split(",") for pair in text.split(";") if pair.strip())
        return [(float(x), float(y)) for x, y in pairs]
    except ValueError as error:
        cause = f"a <polygon> has points={text[:40]!r}"
        raise FoveateError(location, cause, "Write the points as x,y;x,y;x,y") from error
