"""Pre-labels as Label Studio tasks with predictions, their labeling config, and images/."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element

from foveate.data.prelabel import LabelKind, PredictedLabel, Prelabel
from foveate.data.readers.label_studio import LOCAL_FILES_PREFIX
from foveate.data.writers.data_loss import DataLossCounts
from foveate.data.writers.images import assign_file_names, copy_image_files
from foveate.data.writers.xml_documents import append_element, encode_xml

# The names in Label Studio's own templates, so that the tasks also fit a project made from one.
_IMAGE_NAME, _BOX_CONTROL_NAME, _CHOICE_CONTROL_NAME = "image", "label", "choice"
_PERCENT_DECIMALS = 6


def write_directory(
    prelabels: Mapping[Path, Prelabel],
    classes: Sequence[str],
    directory: Path,
    losses: DataLossCounts,
    url_directory: str,
) -> None:
    """`url_directory` is the final path of `directory` below Label Studio's document root."""
    file_names = assign_file_names(list(prelabels), losses)
    urls = (
        LOCAL_FILES_PREFIX + quote(f"{url_directory}/images/{name}", errors="surrogateescape")
        for name in file_names
    )
    tasks = [
        {"data": {_IMAGE_NAME: url}, "predictions": [_build_prediction(prelabel)]}
        for url, prelabel in zip(urls, prelabels.values(), strict=True)
    ]
    (directory / "tasks.json").write_text(json.dumps(tasks))
    config = _build_config(next(iter(prelabels.values())).kind, classes)
    (directory / "label-config.xml").write_bytes(encode_xml(config))
    copy_image_files(list(prelabels), [directory / "images" / name for name in file_names])


def _build_config(kind: LabelKind, classes: Sequence[str]) -> Element:
    view = Element("View")
    append_element(view, "Image", name=_IMAGE_NAME, value=f"${_IMAGE_NAME}", zoom="true")
    if kind == "boxes":
        control = append_element(view, "RectangleLabels", name=_BOX_CONTROL_NAME)
    else:
        choice = "multiple" if kind == "tags" else "single"
        control = append_element(view, "Choices", name=_CHOICE_CONTROL_NAME, choice=choice)
    control.set("toName", _IMAGE_NAME)
    for name in classes:
        append_element(control, "Label" if kind == "boxes" else "Choice", value=name)
    return view


def _build_prediction(prelabel: Prelabel) -> dict[str, Any]:
    """Return the prediction of a task. Its `score`, the mean of the labels', sorts the tasks."""
    prediction: dict[str, Any] = {"model_version": "foveate", "result": []}
    if not prelabel.labels:
        return prediction
    if prelabel.kind == "boxes":
        results = [
            _build_region(prelabel, label) | {"id": f"box{index}"}
            for index, label in enumerate(prelabel.labels)
        ]
    else:
        names = {"from_name": _CHOICE_CONTROL_NAME, "to_name": _IMAGE_NAME}
        results = [{"type": "choices", **names, "value": {"choices": prelabel.names}}]
    return prediction | {"result": results, "score": fmean(x.score for x in prelabel.labels)}


def _build_region(prelabel: Prelabel, label: PredictedLabel) -> dict[str, Any]:
    (x1, y1, x2, y2), width, height = label.box, prelabel.width, prelabel.height
    fractions = {"x": x1 / width, "y": y1 / height}
    fractions |= {"width": (x2 - x1) / width, "height": (y2 - y1) / height}
    percentages = {key: round(100 * value, _PERCENT_DECIMALS) for key, value in fractions.items()}
    return {
        "type": "rectanglelabels",
        "from_name": _BOX_CONTROL_NAME,
        "to_name": _IMAGE_NAME,
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "score": label.score,
        "value": {**percentages, "rotation": 0, "rectanglelabels": [label.name]},
    }
