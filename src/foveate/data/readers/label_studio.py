"""Label Studio's exports (JSON, JSON-MIN, CSV and TSV), with regions in percent of the image."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import unquote

from foveate.data.checks.orientation import ImageGeometry
from foveate.data.dataset import UNIT_SIZE, Box, Dataset
from foveate.data.diagnostics import format_diagnostic
from foveate.data.file_search import is_image_file
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_bytes, read_leading_bytes
from foveate.data.labels.uploads import match_uploads, strip_upload_prefix
from foveate.data.readers.boxes import (
    Point,
    compute_bounding_box,
    compute_ellipse_bounds,
    compute_rectangle_corners,
    parse_declared_size,
    read_image_size_or_unit_size,
)
from foveate.data.readers.image_annotations import ImageAnnotations, build_annotated_dataset
from foveate.data.readers.label_studio_schema import (
    Result,
    ResultValue,
    Task,
    TaxonomyPath,
    parse_predictions,
    parse_tasks,
)
from foveate.data.readers.label_studio_table import (
    is_label_studio_table,
    read_flat_json,
    read_table_tasks,
)
from foveate.data.readers.tables import table_files
from foveate.data.readers.tables.json_records import build_table
from foveate.data.readers.tables.split_columns import SplitColumns
from foveate.data.readers.tables.table import concatenate_tables
from foveate.errors import FoveateError

_FORMAT_SIGNATURE = re.compile(
    rb'\W*\[\s*\{.*"(annotations|completions|annotation_id|original_width)"', re.DOTALL
)
_FULL_EXPORT_KEY = re.compile(rb'"(annotations|completions)"\s*:')
_PREDICTIONS_SIGNATURE = re.compile(rb'\W*\[\s*\{.*"predictions"\s*:\s*\[', re.DOTALL)
_TASK_DATA_KEY = re.compile(rb'"data"\s*:\s*\{')
LOCAL_FILES_PREFIX = "/data/local-files/?d="
_IMAGE_COLUMN = "image"

_ClassNames = dict[tuple[str, TaxonomyPath], str]
"""The class name of each choice, keyed by its control (`from_name`) and its taxonomy path."""


def find_files(source: LabelSource) -> list[Path]:
    files = source.find_files(".json", ".json.gz")
    return source.require_one_file_per_split(
        [x for x in files if _FORMAT_SIGNATURE.match(read_leading_bytes(x)) and not _is_import(x)]
    )


def find_prediction_files(source: LabelSource) -> list[Path]:
    return source.require_one_file_per_split([*filter(_is_import, source.find_files(".json"))])


def find_table_files(source: LabelSource) -> list[Path]:
    return table_files.find_export_tables(source, is_label_studio_table)


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    tasks_by_file: dict[Path, list[Task]] = {}
    diagnostics = []
    for file in files:
        if _FULL_EXPORT_KEY.search(read_leading_bytes(file)):
            tasks_by_file[file] = parse_tasks(file, source.read_text(file))
        else:
            tasks_by_file[file], table_diagnostics = read_table_tasks(
                source, read_flat_json(source, file)
            )
            diagnostics += table_diagnostics
    return _build_dataset(source, tasks_by_file, diagnostics)


def read_prediction_files(source: LabelSource, files: list[Path]) -> Dataset:
    """Read tasks that were never imported, and take their predictions as labels."""
    tasks_by_file = {file: parse_predictions(file, source.read_text(file)) for file in files}
    diagnostic = "The labels are a model's predictions. For corrected labels, export the project."
    return _build_dataset(source, tasks_by_file, [diagnostic])


def read_table_files(source: LabelSource, files: list[Path]) -> Dataset:
    tasks_by_file, diagnostics = {}, []
    for file in files:
        tasks_by_file[file], table_diagnostics = read_table_tasks(
            source, table_files.read_tables(source, [file])
        )
        diagnostics += table_diagnostics
    return _build_dataset(source, tasks_by_file, diagnostics)


def _is_import(file: Path) -> bool:
    """Whether `file` has tasks with only predictions. An export has annotations, even if empty."""
    leading_bytes = read_leading_bytes(file)
    if _FULL_EXPORT_KEY.search(leading_bytes) or not _PREDICTIONS_SIGNATURE.match(leading_bytes):
        return False
    content = read_bytes(file).replace(b"\0", b"")  # UTF-16 pads ASCII with zeros.
    return bool(_TASK_DATA_KEY.search(content)) and not _FULL_EXPORT_KEY.search(content)


def _build_dataset(
    source: LabelSource, tasks_by_file: dict[Path, list[Task]], diagnostics: list[str]
) -> Dataset:
    tasks = [(file, task) for file, file_tasks in tasks_by_file.items() for task in file_tasks]
    references = [_get_image_reference(source, file, task) for file, task in tasks]
    file_name_counts = Counter(map(_get_file_name, set(references)))
    paths = {
        (file, reference): _find_image(
            source,
            file,
            reference,
            is_file_name_unique=file_name_counts[_get_file_name(reference)] == 1,
        )
        for (file, task), reference in zip(tasks, references, strict=True)
        if task.completed_annotations
    }
    # Percentages need the size of the image, so the uploads are matched before they are scaled.
    original_paths, upload_diagnostics = match_uploads(source, paths.values())
    class_names = _build_choice_class_names([task for _, task in tasks])
    images: list[ImageAnnotations | None] = []
    reannotated_paths = []
    for (file, task), reference in zip(tasks, references, strict=True):
        image = None
        if annotations := task.completed_annotations:
            image_path = original_paths.get(paths[file, reference], paths[file, reference])
            image = ImageAnnotations(image_path, frozenset())
            _add_results(image, f"{file}, task {reference}", annotations[-1].result, class_names)
            reannotated_paths += [image_path] * (len(annotations) > 1)
        images.append(image)
    _assign_splits(source, tasks_by_file, images)
    heading = "Annotated more than once, so the ground truth or the latest annotation is used"
    annotation_diagnostics = format_diagnostic(
        heading, reannotated_paths, limit=3, format_item=source.format_path
    )
    diagnostics = [*dict.fromkeys(diagnostics), *upload_diagnostics, *annotation_diagnostics]
    return build_annotated_dataset(
        source, "Label Studio", [*filter(None, images)], diagnostics=diagnostics
    )


def _assign_splits(
    source: LabelSource,
    tasks_by_file: dict[Path, list[Task]],
    images: list[ImageAnnotations | None],
) -> None:
    """Set `splits` and `group` on `images`, reading each task's `data` as a table row."""
    if not images:
        return
    tables = [
        build_table(file, enumerate(({_IMAGE_COLUMN: ""} | task.data for task in tasks), 1))
        for file, tasks in tasks_by_file.items()
    ]
    split_columns = SplitColumns(source, concatenate_tables(tables), _IMAGE_COLUMN)
    paths = [image.path if image else None for image in images]
    for _, splits, group, image_annotations in split_columns.group_by_image(images, paths):
        for image in image_annotations:
            image.splits, image.group = splits, group


def _get_image_reference(source: LabelSource, file: Path, task: Task) -> str:
    """Return the path in the image URL of `task`. The URL is never fetched."""
    paths_by_field = {
        key: _extract_url_path(text) for key, text in task.data.items() if isinstance(text, str)
    }
    if image_column := source.options.image_column:
        image_paths = [paths_by_field[image_column]] if image_column in paths_by_field else []
    else:
        image_paths = [path for path in paths_by_field.values() if is_image_file(Path(path))]
        if not image_paths and "image" in paths_by_field:
            image_paths = [paths_by_field["image"]]
    if len({strip_upload_prefix(_get_file_name(path)) for path in image_paths}) != 1:
        cause = f"has a task whose data ({', '.join(task.data)}) references 0 or several images"
        raise FoveateError(file, cause, "Select the image field with --image-column")
    return image_paths[0]


def _extract_url_path(url: str) -> str:
    url = url.strip()
    if LOCAL_FILES_PREFIX in url:
        return unquote(url.partition(LOCAL_FILES_PREFIX)[2])
    if "://" in url or url.startswith("/data/upload/"):
        return unquote(url.partition("?")[0].rpartition("://")[2])
    return url


def _get_file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _find_image(source: LabelSource, file: Path, reference: str, is_file_name_unique: bool) -> Path:
    """Return the image path for `reference`.

    If `reference` matches no image and `is_file_name_unique`, its directories are ignored.
    """
    file_name = _get_file_name(reference)
    matches_file_name_only = (
        is_file_name_unique
        and not source.find_matching_images(reference, file)
        and source.find_matching_images(file_name, file)
    )
    return source.resolve_image(file_name if matches_file_name_only else reference, file)


def _build_choice_class_names(tasks: list[Task]) -> _ClassNames:
    """Return the class name of each choice: the last element of its taxonomy path.

    An ambiguous name is prefixed with its ancestors or with the name of its control.
    """
    annotations = (annotation for task in tasks for annotation in task.completed_annotations[-1:])
    results = (result for annotation in annotations for result in annotation.result)
    choices = {(r.from_name, path, r.is_region) for r in results for path in r.value.choice_paths}
    choice_keys = {(control, path) for control, path, _ in choices}
    leaf_counts = Counter((control, path[-1]) for control, path in choice_keys)
    names = {
        (control, path): "/".join(path) if leaf_counts[control, path[-1]] > 1 else path[-1]
        for control, path in choice_keys
    }
    image_level_keys = {(control, path) for control, path, is_region in choices if not is_region}
    name_counts = Counter(names[key] for key in image_level_keys)
    ambiguous_controls = {key[0] for key in image_level_keys if name_counts[names[key]] > 1}
    return {
        key: f"{key[0]}: {name}" if key[0] in ambiguous_controls else name
        for key, name in names.items()
    }


def _add_results(
    image: ImageAnnotations, location: str, results: list[Result], class_names: _ClassNames
) -> None:
    def get_choice_classes(result: Result) -> list[str]:
        return [class_names[result.from_name, path] for path in result.value.choice_paths]

    # A region's shape and its labels may be separate results with one id.
    regions: dict[object, list[Result]] = defaultdict(list)
    for index, result in enumerate(results):
        image.size = image.size or parse_declared_size(
            result.original_width, result.original_height
        )
        if result.is_region:
            regions[index if result.id is None else str(result.id)].append(result)
        else:
            image.tags.update(get_choice_classes(result))
    if regions:
        image.size = _get_displayed_size(image.path, image.size)
    for region_results in regions.values():
        names = [name for result in region_results for name in result.value.label_names]
        names = names or [name for result in region_results for name in get_choice_classes(result)]
        points = _compute_region_points(region_results[0].value, image.size or UNIT_SIZE)
        if names and points is not None:
            image.boxes += [
                Box(name, compute_bounding_box(location, points)) for name in dict.fromkeys(names)
            ]
        else:
            image.skipped_shapes.append(region_results[0].type)


def _get_displayed_size(path: Path, declared_size: tuple[int, int] | None) -> tuple[int, int]:
    """Return the (width, height) that percent coordinates refer to: after EXIF orientation."""
    size = read_image_size_or_unit_size(path)
    # An annotation that is saved before its image has loaded declares the size 1 x 1.
    if declared_size is None or declared_size == UNIT_SIZE:
        return size
    # Imported annotations often declare the size of the stored pixels.
    is_transposed = size != declared_size and size == declared_size[::-1]
    if is_transposed and ImageGeometry.from_file(path).stored_size == declared_size:
        return size
    return declared_size


def _compute_region_points(value: ResultValue, size: tuple[int, int]) -> list[Point] | None:
    """Return points, in pixels, whose bounding box is the region's, or None if it has no area."""

    def convert_to_pixels(x: float, y: float) -> Point:
        return x * size[0] / 100, y * size[1] / 100

    if value.points is not None:
        return [convert_to_pixels(*point) for point in value.points]
    if value.x is None or value.y is None:
        return None
    origin, degrees = convert_to_pixels(value.x, value.y), value.rotation or 0
    if value.radius_x is not None and value.radius_y is not None:
        radii = convert_to_pixels(value.radius_x, value.radius_y)
        return compute_ellipse_bounds(origin, radii, degrees)
    if value.width is None or value.height is None:
        return None
    # A rectangle rotates about its top left corner.
    bottom_right = convert_to_pixels(value.x + value.width, value.y + value.height)
    return compute_rectangle_corners((*origin, *bottom_right), degrees, origin)
