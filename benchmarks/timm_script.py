"""The rival of a whole command: a short timm script that embeds the given image files."""

import sys

import timm
import torch
from PIL import Image

device = "cuda" if torch.cuda.is_available() else "cpu"
name, options = "vit_small_patch14_reg4_dinov2.lvd142m", {"input_size": (3, 224, 224)}
network = timm.create_model(name, pretrained=True, img_size=224).eval().to(device)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network) | options)
for path in sys.argv[1:]:
    with torch.inference_mode():
        print(network(transform(Image.open(path).convert("RGB"))[None].to(device))[0, 0].item())
