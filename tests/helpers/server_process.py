"""Running `foveate serve` or `foveate app` on a free loopback port."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def run_server_process(*arguments):
    """Yield the process and its root URL."""
    command = [sys.executable, "-m", "foveate", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"http://127[^/]+/", line) for line in process.stderr)
            yield process, next(filter(None, matches))[0]
        finally:
            process.send_signal(signal.SIGINT)
