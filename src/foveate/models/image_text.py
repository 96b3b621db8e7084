"""SigLIP, whose image and text embeddings are comparable. It needs the transformers package."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveate.errors import FoveateError, get_first_line, import_extra
from foveate.models.hub import suppress_log_warnings
from foveate.models.precision import autocast_bfloat16

DEFAULT_IMAGE_TEXT_MODEL = "google/siglip2-base-patch16-224"

_PINNED_REVISIONS = {DEFAULT_IMAGE_TEXT_MODEL: "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"}
_REMEDY = f"Check the connection to huggingface.co, or set teacher.name={DEFAULT_IMAGE_TEXT_MODEL}"


class ImageTextModel:
    """A fixed-resolution SigLIP or SigLIP 2, whose weights are loaded on first use.

    Args:
        name: A Hugging Face repository, or a local directory.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._transformers, self.device = import_extra("transformers", "teacher"), device
        try:
            self.directory = Path(name) if Path(name).is_dir() else _download_model(name)
            self._config = self._load_pretrained("AutoConfig")
        except Exception as error:  # Download errors have no common base class.
            cause = f"cannot be downloaded or read ({get_first_line(error)})"
            raise FoveateError(name, cause, _REMEDY) from error
        if self._config.model_type != "siglip":
            remedy = "Set teacher.name to a SigLIP with a fixed resolution"
            raise FoveateError(name, f"has the model type {self._config.model_type}", remedy)
        self.image_size: int = self._config.vision_config.image_size

    def get_output_signature(self) -> dict[str, object]:
        """Return what identifies the outputs. Hashing the weights would read gigabytes."""
        files = sorted(path.resolve() for path in self.directory.glob("*.safetensors"))
        weights = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return {"weights": weights, "device": self.device.type}

    @torch.no_grad()
    def encode_images(self, images: Tensor, grid_size: int, region_size: float) -> Tensor:
        """Return unit embeddings [B, 1 + grid_size², D] of uint8 `images` [B, H, W, 3].

        The first is of the whole image. The others pool the same tokens within each square of a
        grid, whose side is the fraction `region_size`, so they need no further pass.
        """
        encoder = self._network.vision_model
        pixels = images.to(self.device).permute(0, 3, 1, 2) / 127.5 - 1
        with autocast_bfloat16(self.device):
            output = encoder(pixel_values=pixels)
            length = self.image_size // self._config.vision_config.patch_size
            tokens = output.last_hidden_state.unflatten(1, (length, length))
            size = max(1, round(region_size * length))
            starts = torch.linspace(0, length - size, grid_size).round().long().tolist()
            regions = (tokens[:, y : y + size, x : x + size] for y in starts for x in starts)
            embeddings = [output.pooler_output, *(encoder.head(x.flatten(1, 2)) for x in regions)]
        return functional.normalize(torch.stack(embeddings, 1).float(), dim=-1)

    @torch.no_grad()
    def encode_texts(self, texts: list[str]) -> Tensor:
        """Return [N, D + 1]: the weights and the bias of each text's logit on image embeddings."""
        network, length = self._network, self._config.text_config.max_position_embeddings
        # The model was trained on lowercase text, and pools the last token of the padding.
        token_ids = self._tokenizer(
            [text.lower() for text in texts],
            padding="max_length",
            truncation=True,
            max_length=length,
            return_tensors="pt",
        ).input_ids
        embeddings = network.text_model(token_ids.to(self.device)).pooler_output
        weights = network.logit_scale.exp() * functional.normalize(embeddings)
        return torch.column_stack([weights, network.logit_bias.expand(len(texts))])

    @cached_property
    def _network(self) -> Any:
        network = self._load_pretrained("AutoModel", dtype="float32", use_safetensors=True)
        return network.to(self.device).eval()

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load_pretrained("AutoTokenizer")

    @suppress_log_warnings("transformers")  # Warns of SigLIP's unused special token ids.
    def _load_pretrained(self, class_name: str, **options: Any) -> Any:
        auto_class = getattr(self._transformers, class_name)
        return auto_class.from_pretrained(self.directory, trust_remote_code=False, **options)


@suppress_log_warnings("huggingface_hub")
def _download_model(name: str) -> Path:
    from huggingface_hub import snapshot_download  # Deferred: the import is slow.

    revision, patterns = _PINNED_REVISIONS.get(name), ["*.json", "*.model", "*.safetensors"]
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
