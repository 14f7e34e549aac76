"""Meta's DINOv2 weights from the hub, renamed for timm's implementation of the same network."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

TIMM_NAMES = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}

_RENAMED = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def download_for_timm(name: str) -> dict[str, Tensor]:
    published, state = load_file(hf_hub_download(name, "model.safetensors")), {}
    for key, tensor in published.items():
        if key.endswith("mask_token") or ".key." in key or ".value." in key:
            continue
        if ".query." in key:
            tensor = torch.cat([published[key.replace(".query.", f".{part}.")] for part in ("query", "key", "value")])
        for old, new in (_RENAMED | {"attention.attention.query": "attn.qkv"}).items():
            key = key.replace(old, new)
        state[key] = tensor
    return state
