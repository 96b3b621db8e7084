"""Predicting on a detector's raw boxes, with COCO results on stdout or in a file."""

import gzip
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from pydantic_core import to_json

from foveate.cli.prediction.request import PredictRequest
from foveate.console import logger
from foveate.errors import FoveateError
from foveate.tasks.protocol import SupportsCandidates


def predict_candidates(request: PredictRequest) -> None:
    output_path = request.output_path
    if output_path is None:
        _print_json_arrays(_predict_json_arrays(request, start_index=0))
        return
    if not output_path.name.lower().endswith((".json", ".json.gz")):
        remedy = "Use the extension .json or .json.gz"
        raise FoveateError(output_path, "cannot hold COCO results", remedy)
    # The fingerprint covers the candidates, so an index identifies an image.
    with request.open_journal([index] for index in count()) as journal:
        for json_array in _predict_json_arrays(request, journal.entry_count):
            journal.append_entry([journal.entry_count], json_array)
        with journal.commit_output() as temporary_path, temporary_path.open("wb") as file:
            if output_path.suffix.lower() == ".gz":
                with gzip.GzipFile("", "wb", 3, file, mtime=0) as compressed_file:
                    _concatenate_json_arrays(journal.read_results(), compressed_file.write)
            else:
                _concatenate_json_arrays(journal.read_results(), file.write)
            if request.as_json:
                _print_json_arrays(journal.read_results())
    logger.info(f"Wrote {output_path}.")


def _predict_json_arrays(request: PredictRequest, start_index: int) -> Iterator[bytes]:
    """Return a JSON array of COCO results for each image from `start_index` on."""
    assert isinstance(request.model, SupportsCandidates) and request.candidates
    threshold = 0 if request.keeps_all_boxes else request.threshold
    results = request.model.stream_candidates(
        request.candidates, request.image_source, threshold=threshold, start=start_index
    )
    # Unlike `json.dumps`, `to_json` leaves the control character DEL unescaped.
    return (to_json(rows, ensure_ascii=True).replace(b"\x7f", rb"\u007f") for rows in results)


def _print_json_arrays(json_arrays: Iterable[bytes]) -> None:
    _concatenate_json_arrays(json_arrays, lambda text: sys.stdout.write(text.decode()))
    print()


def _concatenate_json_arrays(
    json_arrays: Iterable[bytes], write_bytes: Callable[[bytes], object]
) -> None:
    is_empty = True
    for json_array in json_arrays:
        if items := json_array[1:-1]:
            write_bytes((b"[" if is_empty else b",") + items)
            is_empty = False
    write_bytes(b"[]" if is_empty else b"]")
