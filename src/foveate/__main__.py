"""The process entry point, for `foveate` and `python -m foveate`."""

import atexit
import gc
import os
import sys

from foveate.cli import main


def run_process() -> None:
    """Run the command, and skip the interpreter's teardown, which takes a second with torch."""
    exit_codes: list[int] = []

    @atexit.register  # It is registered first, so it runs after every library's exit handler.
    def exit_immediately() -> None:
        if exit_codes:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_codes[0])

    # Importing torch creates long-lived objects only, so the first collection waits until after it.
    gc.set_threshold(1_000_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(100_000))
    try:
        main()
    except SystemExit as error:
        if isinstance(error.code, int):
            exit_codes.append(error.code)
        raise


if __name__ == "__main__":
    run_process()
