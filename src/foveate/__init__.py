"""Train a model on your own images in minutes, and see where it looked."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from foveate.errors import FoveateError

if TYPE_CHECKING:
    from foveate.api import config, embed, export, load, report, select, serve, train
    from foveate.data.checks.validation import check
    from foveate.data.conversion import convert
    from foveate.data.image_io.arrays import ImageArray
    from foveate.data.prelabeling import write_prelabels
    from foveate.data.video.frames import read_video
    from foveate.visualization.annotated_video import draw_video

__all__ = [
    "FoveateError",
    "ImageArray",
    "check",
    "config",
    "convert",
    "draw_video",
    "embed",
    "export",
    "load",
    "read_video",
    "report",
    "select",
    "serve",
    "train",
    "write_prelabels",
]

_TORCH_FREE_MODULES = {
    "ImageArray": "foveate.data.image_io.arrays",
    "check": "foveate.data.checks.validation",
    "convert": "foveate.data.conversion",
    "draw_video": "foveate.visualization.annotated_video",
    "read_video": "foveate.data.video.frames",
    "write_prelabels": "foveate.data.prelabeling",
}


def __getattr__(name: str) -> Any:
    # The API needs torch, which takes seconds to import, so it is loaded on first use.
    if name in __all__:
        return getattr(import_module(_TORCH_FREE_MODULES.get(name, "foveate.api")), name)
    raise AttributeError(f"module 'foveate' has no attribute {name!r}")
