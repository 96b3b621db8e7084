import re
import subprocess
import sys
import tarfile

from saved_predictions import FIXTURE_DIRECTORY


def test_successful_command_prints_no_library_warnings(tmp_path):
    with tarfile.open(FIXTURE_DIRECTORY / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    arguments = "eval model inputs/truth.json --candidates inputs/raw.json --report report.html"
    process = subprocess.run(
        [sys.executable, "-m", "foveate", *arguments.split()],
        cwd=tmp_path / "dedupe",
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert re.findall(r".*(?:\wWarning:|nanobind|onnxruntime).*", process.stderr) == []
