"""Foveate's Python API as a contender of `speed.py`. The variant is a model directory."""

from collections import deque

from speed_protocol import Contender, run_contender

import foveate


def create_contender(directory, device):
    model = foveate.load(directory, device=device)
    return Contender(model.predict, lambda paths: deque(model.predict(paths), maxlen=0), {})


if __name__ == "__main__":
    run_contender(create_contender)
