"""Creating a timm network by name, with its weights from the Hugging Face Hub cache."""

import difflib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError

from foveate.console import logger
from foveate.errors import FoveateError, get_first_line

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

PINNED_REVISIONS = {
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "timm/vit_base_patch14_reg4_dinov2.lvd142m": "3b06466a5548c52b8b98822e1390987695fcbf82",
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": "c04b5193082a8d5b0c4856c7937384a48136c5de",
}
"""The commit hash of every preset's backbone, by repository."""

_WEIGHTS_FILENAME = "model.safetensors"


@contextmanager
def suppress_log_warnings(logger_name: str) -> Iterator[None]:
    """Log only errors inside the block, unless the user has enabled INFO or DEBUG."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    if logger.getEffectiveLevel() == logging.WARNING:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@suppress_log_warnings("huggingface_hub")  # Warns of a missing token, even for public weights.
@suppress_log_warnings("timm")  # Lists the classifier's weights as unexpected keys.
def create_network(
    name: str, image_size: int | None, stride: int | None, pretrained: bool, **options: Any
) -> Any:
    """Create a network for square images of `image_size`, or with None for images of any shape."""
    import timm

    config = _get_pretrained_config(name)
    if config.fixed_input_size:
        options |= {"img_size": image_size} if image_size else {"dynamic_img_size": True}
    try:
        if pretrained and (weights_path := _resolve_weights_path(config)):
            options["pretrained_cfg_overlay"] = {"file": weights_path, "custom_load": False}
        if stride is None:
            return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
        stages = timm.create_model(name, features_only=True, **options).feature_info
        if stride not in stages.reduction():
            cause = f"has no feature map at stride {stride}"
            raise FoveateError(name, cause, f"Set backbone.stride to one of {stages.reduction()}")
        stage = dict(zip(stages.reduction(), stages.out_indices, strict=True))[stride]
        return timm.create_model(
            name, pretrained=pretrained, features_only=True, out_indices=(stage,), **options
        )
    except FoveateError:
        raise
    except TypeError as error:
        cause = f"cannot be built in the form that this task needs ({get_first_line(error)})"
        raise FoveateError(name, cause, "Choose another --backbone") from error
    except Exception as error:  # Download errors have no common base class.
        cause = f"the backbone cannot be downloaded or built ({get_first_line(error)})"
        remedy = "Check the connection to huggingface.co, or choose another --backbone"
        raise FoveateError(name, cause, remedy) from error


def is_preset_transformer(name: str) -> bool:
    return name.startswith("vit_") and f"timm/{name}" in PINNED_REVISIONS


def find_pinned_weights(name: str) -> Path | None:
    """Return the weights file of a preset's backbone, or None if it has not been downloaded."""
    path = _find_cached_weights(f"timm/{name}", PINNED_REVISIONS[f"timm/{name}"])
    return Path(path) if path else None


def _get_pretrained_config(name: str) -> "PretrainedCfg":
    import timm

    # timm also accepts repository addresses, which a model directory must not be able to request.
    known_names = timm.list_pretrained()
    architectures = {full_name.split(".")[0] for full_name in known_names}
    if name not in known_names and name not in architectures:
        similar_names = difflib.get_close_matches(name, known_names, n=1) or ["resnet50.a1_in1k"]
        remedy = f"Pass --backbone a name from timm.list_pretrained(), such as {similar_names[0]}"
        raise FoveateError(name, "not a pretrained timm backbone", remedy)
    return timm.get_pretrained_cfg(name)


def _resolve_weights_path(config: "PretrainedCfg") -> str | None:
    """Return the local weights file, or None if timm has to download it.

    A cached file is used without a request, whereas timm would wait for the hub's response.
    """
    repository = config.hf_hub_id
    if not repository or config.hf_hub_filename:
        return None
    revision = PINNED_REVISIONS.get(repository)
    if (path := _find_cached_weights(repository, revision)) or not revision:
        return path
    try:
        return hf_hub_download(repository, _WEIGHTS_FILENAME, revision=revision)
    except LocalEntryNotFoundError:  # The hub is unreachable.
        if not (path := _find_cached_weights(repository, revision=None)):
            raise
    logger.warning(
        f"{repository}: revision {revision} cannot be downloaded; using the cached {path}."
    )
    return path


def _find_cached_weights(repository: str, revision: str | None) -> str | None:
    path = try_to_load_from_cache(repository, _WEIGHTS_FILENAME, revision=revision)
    return path if isinstance(path, str) else None
