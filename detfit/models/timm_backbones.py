"""timm's networks under the backbone contract: pyramids, and plain vision transformers."""

import difflib
from itertools import pairwise
from typing import Any

import timm
from timm.layers import DropPath
from timm.models import load_state_dict
from torch import Tensor, nn
from torch.nn import functional as F

from detfit.errors import UserError, first_line
from detfit.messages import listing
from detfit.models import dinov2
from detfit.models.backbones import Backbone, channels_last
from detfit.models.pretrained import downloading

_FINEST_STRIDE = 4
_VIT_STRIDE = 16
_PLAIN_VITS = ("vision_transformer", "deit", "eva")  # timm's modules


class TimmPyramid(Backbone):
    """A timm network's feature maps from stride 4 on."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = channels_last(body)
        levels = body.feature_info.get_dicts()
        self._first = next(number for number, level in enumerate(levels) if level["reduction"] >= _FINEST_STRIDE)
        self._returns_nhwc = "NHWC" in str(getattr(body, "output_fmt", ""))
        self.channels = [level["num_chs"] for level in levels[self._first :]]
        self.strides = [level["reduction"] for level in levels[self._first :]]
        self.mean, self.std = body.pretrained_cfg["mean"], body.pretrained_cfg["std"]
        self._stage_ends = [level["module"] for level in levels]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self.body(pixels)[self._first :]
        return [item.permute(0, 3, 1, 2) for item in maps] if self._returns_nhwc else maps

    @property
    def stages(self) -> list[nn.Module]:  # type: ignore[override]
        """The stem, then the parameters up to each feature map."""
        modules = [(name.removeprefix("model."), module) for name, module in self.body.named_modules()]
        dotted = [f"{name.replace('_', '.')}." for name, _ in modules]  # timm flattens `stages.0` into `stages_0`
        ends = [f"{end.replace('_', '.')}." for end in self._stage_ends]
        spans = [[i for i, name in enumerate(dotted) if name.startswith(end)] for end in ends]
        stem_end = spans[self._first - 1][-1] + 1 if self._first else spans[0][0]
        bounds = [0, stem_end, *(span[-1] + 1 for span in spans[self._first : -1]), len(modules)]
        return [
            nn.ParameterList(p for _, module in modules[start:stop] for p in module.parameters(recurse=False))
            for start, stop in pairwise(bounds)
        ]


class TimmViT(Backbone):
    """A plain ViT's last tokens as one map of stride 16. For other patch sizes the image is resized to fit."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = body
        self.channels, self.strides = [body.embed_dim], [_VIT_STRIDE]
        self.mean, self.std = body.pretrained_cfg["mean"], body.pretrained_cfg["std"]
        self.stages = [body.patch_embed, *body.blocks[:-1], nn.ModuleList([body.blocks[-1], body.norm])]
        for name in ("fc_norm", "attn_pool"):  # they belong to the classifier
            if getattr(body, name, None) is not None:
                getattr(body, name).requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        patch = self.body.patch_embed.patch_size[0]
        if patch != _VIT_STRIDE:
            pixels = F.interpolate(pixels, [side // _VIT_STRIDE * patch for side in pixels.shape[2:]], mode="bilinear")
        return self.body.forward_intermediates(pixels, indices=1, norm=True, intermediates_only=True)


def is_plain_vit(name: str) -> bool:
    return timm.models.is_model_in_modules(dinov2.TIMM_NAMES.get(name, name), _PLAIN_VITS)


def timm_backbone(name: str, pretrained: bool, weights: str | None, drop_path: float = 0.0) -> Backbone:
    """`weights` is a local file, and takes the place of the download."""
    architecture = dinov2.TIMM_NAMES.get(name, name)
    if ":" not in name and not timm.is_model(architecture):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        raise UserError(f"backbone.name={name} is not a timm model. Try {listing(close) or 'timm.list_models()'}.")
    is_vit = is_plain_vit(name)
    options: dict[str, Any] = {"num_classes": 0, "dynamic_img_size": True} if is_vit else {"features_only": True}
    options |= {"strict_img_size": False} if architecture.startswith("swin") else {}
    options |= {"drop_path_rate": drop_path} if drop_path else {}

    def create(state: dict[str, Tensor] | None, download: bool = False) -> Any:
        overlay = None if state is None else {"state_dict": state}
        return timm.create_model(architecture, download or state is not None, pretrained_cfg_overlay=overlay, **options)

    try:
        body = create(None)
    except (RuntimeError, TypeError, ValueError, AssertionError, OSError) as error:
        raise UserError(
            f"timm cannot build feature maps from {name}: {first_line(error)}. Choose another backbone.name."
        ) from error
    if weights is not None:
        try:
            body = create(load_state_dict(weights, weights_only=True))
        except Exception as error:  # pickle, zip and safetensors each have errors of their own
            raise UserError(
                f"Cannot load backbone.weights={weights} into {name}: {first_line(error)}. Give that network's state "
                "dict, as .safetensors or .pth."
            ) from error
    elif pretrained:
        with downloading(name, "set backbone.weights=FILE with a local copy, or backbone.pretrained=false"):
            body = create(dinov2.download_for_timm(name)) if name in dinov2.TIMM_NAMES else create(None, download=True)
    for module in body.modules():
        if isinstance(module, DropPath) and not drop_path:  # some networks have stochastic depth by default
            module.drop_prob = 0.0
    return TimmViT(body) if is_vit else TimmPyramid(body)
