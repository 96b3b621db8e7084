"""Device selection, and seeding that leaves the caller's random state unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from foveate.errors import FoveateError


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`. None or "auto" selects the accelerator, or else the CPU."""
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        remedy = "Pass --device cpu, or a GPU that PyTorch can use, such as cuda:0"
        raise FoveateError(f"device {name}", "not available", remedy) from error


@contextmanager
def fork_seeded_rng(*seeds: int) -> Iterator[None]:
    """Seed torch from `seeds` inside the block, and restore its random state afterwards."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu"):
        torch.manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        yield
