import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from foveate.errors import FoveateError
from foveate.models.image_text import DEFAULT_IMAGE_TEXT_MODEL, ImageTextModel

pytestmark = pytest.mark.slow


def test_logits_equal_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    model = ImageTextModel(DEFAULT_IMAGE_TEXT_MODEL, torch.device("cpu"))
    image, texts = Image.new("RGB", (224, 224), "red"), ["the color red", "the color blue"]
    embeddings = model.encode_images(torch.from_numpy(np.array(image))[None], 1, 1.0)[0]
    weights = model.encode_texts([text.upper() for text in texts])
    logits = functional.linear(embeddings, weights[:, :-1], weights[:, -1])

    processor = transformers.AutoProcessor.from_pretrained(model.directory)
    inputs = processor(image, texts, padding="max_length", max_length=64, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(model.directory)(**inputs).logits_per_image
    torch.testing.assert_close(logits, expected.expand(2, -1), atol=0.3, rtol=0)  # For bfloat16.
    assert logits[0, 0] > logits[0, 1]


def test_other_architecture_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "clip"}')
    with pytest.raises(FoveateError, match="clip"):
        ImageTextModel(str(tmp_path), torch.device("cpu"))
