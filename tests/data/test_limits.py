"""Input beyond a limit is rejected, in a subprocess with memory and CPU time limits."""

import gzip
import io
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
from openpyxl import Workbook

from foveate.data.read import read_dataset

SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from pathlib import Path
from foveate.data.candidates.read import read_candidates
from foveate.data.image import ImageLoader, read_upright_size
from foveate.data.read import read_dataset
from foveate.errors import FoveateError
load = ImageLoader().load
for reader, path in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        print(globals()[reader](Path(path)))
    except FoveateError as error:
        print(error)
"""
DEPTH = 1_000_000
ROW = "0 0.5 0.5 0.5 0.5\n"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux resource limits")


def run_with_resource_limits(*readers_and_paths):
    """Return each reader's result or error message. Any output on stderr fails the test."""
    command = [sys.executable, "-c", SCRIPT, *readers_and_paths]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Each thread reserves memory.
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.splitlines()


def encode_black_png(width, height):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes(min((width // 8 + 1) * height, 2**25)), 1)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, (header, pixels, b"IEND")))


def encode_workbook(last_cell):
    book = Workbook()
    book.active["A1"] = book.active[last_cell] = "image"
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def encode_archive_with_declared_size(size):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(10_000))
        archive.infolist()[0].file_size = size
    return stream.getvalue()


def test_200_megapixel_image_opens_and_larger_images_are_rejected(write_files):
    sizes = {"photo.png": 14_400, "over.png": 24_000, "far.png": 800_000}
    directory = write_files(
        files={name: encode_black_png(length, length) for name, length in sizes.items()}
    )
    photo, oversized, huge = (directory / name for name in sizes)
    size, *errors = run_with_resource_limits(
        "read_upright_size", photo, "load", oversized, "load", huge
    )
    assert size == "(14400, 14400)"
    assert ["500 megapixels" in line for line in errors] == [True, True]


def test_label_files_beyond_a_limit_are_rejected(write_files):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(200))
    cases = {
        "huge.csv": (b"", "2 GiB"),
        "packed.json.gz": (gzip.compress(b" " * 2**24) * 1024, "2 GiB"),
        "packed.xlsx": (encode_archive_with_declared_size(2**32), "2 GiB"),
        "understated.xlsx": (encode_archive_with_declared_size(10), "damaged"),
        "sparse.xlsx": (encode_workbook("XFD1048576"), "limit exceeded"),
        "deep.json": ('{"images": ' + "[" * DEPTH, "100 levels"),
        "studio.json": ('[{"annotations": ' + "[" * DEPTH, "100 levels"),
        "labelme.json": ('{"shapes": ' + "[" * DEPTH, "100 levels"),
        "deep.xml": ("<annotation>" + "<a>" * DEPTH, "100 levels"),
        "cvat.xml": ("<annotations>" + "<a>" * DEPTH, "100 levels"),
        "laughs.xml": (f'<!DOCTYPE a [<!ENTITY e0 "a">{entities}]><annotation>&e12;', "entities"),
        "outside.xml": ('<!DOCTYPE a [<!ENTITY e SYSTEM "a.txt">]><annotation>&e;', "entities"),
        "deep.yaml": ("names: " + "[" * DEPTH, "100 levels"),
        "long.yaml": ("names: " + "a" * 5 * DEPTH, "4,000,000 characters"),
        "laughs.yaml": (f"a0: &a0 x\n{aliases}names: *a200", "1,000 aliases"),
    }
    directory = write_files(
        "a.jpg", {"a.txt": ROW} | {name: data for name, (data, _) in cases.items()}
    )
    with (directory / "huge.csv").open("wb") as file:
        file.truncate(2**32)
    lines = run_with_resource_limits(
        *(argument for name in cases for argument in ("read_dataset", directory / name))
    )
    for line, (name, (_, cause)) in zip(lines, cases.items(), strict=True):
        assert name in line and cause in line


def test_too_many_candidates_are_rejected_before_parsing(write_files):
    results = gzip.compress(b'{"score":1},' * 1_000_000, 1) * 21
    directory = write_files(files={"raw.json.gz": results, "yolo/a.txt": "0\n" * 21_000_000})
    lines = run_with_resource_limits(
        "read_candidates", directory / "raw.json.gz", "read_candidates", directory / "yolo"
    )
    assert ["20,000,000" in line for line in lines] == [True, True]


def test_brackets_in_json_strings_do_not_count_as_nesting(write_files):
    text = '{"shapes": [], "imageData": "\\\\", "flags": {"\\"%s": true}}' % ("[" * 200)
    assert read_dataset(write_files("a.jpg", {"a.json": text})).classes == ('"' + "[" * 200,)
