"""Writing results as a CSV table with a row for each image or video frame."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Any, TextIO

from foveate.data.video.frames import FRAME_KEYS
from foveate.files import create_csv_writer


def write_result_table(
    records: Iterable[dict[str, Any]],
    file: TextIO,
    header: Sequence[str],
    format_row: Callable[[dict[str, Any]], Sequence[object]],
) -> None:
    """Write `to_json` records. If the first has `FRAME_KEYS`, they follow the image's column."""
    first_records = list(islice(records := iter(records), 1))
    frame_keys = [key for record in first_records for key in FRAME_KEYS if key in record]
    writer = create_csv_writer(file)
    writer.writerow([header[0], *frame_keys, *header[1:]])
    for record in chain(first_records, records):
        image, *cells = format_row(record)
        writer.writerow([image, *map(record.get, frame_keys), *cells])
