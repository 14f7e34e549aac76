"""Starting from a whole detector: which one a `size` takes, and what the rules have to know of it."""

from collections.abc import Collection
from typing import Any

from detfit.config.compose import Request, compose
from detfit.config.schema import Config, CustomOptim, RcnnModel, TorchvisionModel, TransformersModel
from detfit.planning.networks import (
    chooses_backbone,
    chosen_network_keys,
    leaves_network_open,
    network_settings,
    values_of,
    with_network,
)
from detfit.planning.rules import Choice, is_sgd
from detfit.planning.sizes import Recipe, WholeDetector, preset_for, shipped
from detfit.planning.statistics import Statistics
from detfit.structures.geometry import Resize

# Another value for one of these would leave trained weights without a place, or without their meaning.
_SHAPING_KEYS = {
    f"model.{name}"
    for name in (
        "coco", "norm", "fpn_channels", "anchor_scale", "anchor_ratios", "rpn_convs", "box_convs", "box_layers",
        "mask_channels", "mask_convs",
    )
}  # fmt: skip
_KNOWN_SCORE = 0.5
_STEPS_FOR_THE_FULL_RATE = 1000
_LEAST_SHARE_OF_THE_RATE = 0.1  # where DETR's own training ended


def with_detector_of_size(request: Request, size: str, data: Statistics) -> tuple[Request, list[Choice]]:
    """The first of the size's detectors that suits the data and the user's settings.

    A request that shapes its own network stays as it is, and gets the size's backbone under new heads.
    """
    config, candidates = request.config, preset_for(size).detectors
    if not (candidates and isinstance(config.model, RcnnModel) and leaves_network_open(request)):
        return request, []
    chosen = chosen_network_keys(request)
    if chooses_backbone(chosen) or chosen & _SHAPING_KEYS:
        return request, []
    masks = data.masks if "model.masks" in request.auto_keys else config.model.masks
    reason = f"size={size} starts from this whole detector"
    for candidate in (candidate for candidate in candidates if candidate["masks"] == masks):
        source = values_of(compose([f"model={candidate['model']}"]))
        if obstacle := _obstacle(candidate, source, chosen, data, config.exact):
            reason += f", as {candidate['model']} {obstacle}"
            continue
        if not masks and "model.masks" in request.auto_keys:
            reason += ". The training or the validation images have no masks, so it trains boxes only"
        return with_network(request, source, chosen - request.auto_keys), [
            Choice({"model": candidate["model"]}, reason)
        ]
    return request, []


def _obstacle(
    candidate: dict[str, Any], source: dict[str, Any], chosen: Collection[str], data: Statistics, exact: bool
) -> str | None:
    if lacking := sorted(key for key in chosen if key not in network_settings(source)):
        return f"has no {lacking[0]}"
    if data.most_objects > candidate.get("queries", data.most_objects):
        return f"has {candidate['queries']} queries, and an image has {data.most_objects} objects"
    if exact and not candidate.get("exact", True):
        return "cannot be exact on a GPU"
    return None


def whole_detector(
    config: Config, auto_keys: Collection[str], resize: Resize, network: dict[str, Any] | None
) -> WholeDetector | None:
    """None for a model whose heads start from nothing. `network` is a hub model's description."""
    model = config.model
    if network and isinstance(model, TransformersModel):
        settings = network["config"]
        recipe = _recipe(settings["model_type"], config, auto_keys)
        return WholeDetector(recipe, resize, settings["num_queries"], _query_stride(settings))
    is_trained = isinstance(model, TorchvisionModel) and (model.pretrained or model.weights or config.init_from)
    if is_trained or (isinstance(model, RcnnModel) and model.coco):
        return WholeDetector(_recipe("torchvision", config, auto_keys), resize)
    return None


def rate_for_known_classes(lr: float, steps: int, mean_score: float) -> Choice:
    """A publisher's rate shakes a detector that already finds the classes, and a short run cannot settle it again."""
    if mean_score < _KNOWN_SCORE or steps >= _STEPS_FOR_THE_FULL_RATE:
        return Choice({}, "")
    share = max(_LEAST_SHARE_OF_THE_RATE, steps / _STEPS_FOR_THE_FULL_RATE)
    reason = f"lower, as the model already finds these classes (mean score {mean_score:.2f}) and has {steps} steps"
    return Choice({"optim.lr": float(f"{share * lr:.2g}")}, reason)


def _query_stride(settings: dict[str, Any]) -> int | None:
    """DETR learns its queries. The others pick them among the cells of their feature maps."""
    if settings["model_type"] == "rf_detr":
        return settings["backbone_config"]["patch_size"]
    return min(settings["feat_strides"]) if settings["model_type"] == "d_fine" else None


def _recipe(family: str, config: Config, auto_keys: Collection[str]) -> Recipe:
    """Rates and clipping that were chosen for Adam do not suit SGD, nor the reverse."""
    recipes = shipped("recipes.yaml")
    published = Recipe(**recipes[family])
    name = config.optim.target if isinstance(config.optim, CustomOptim) else config.optim.name
    if "optim.name" in auto_keys or is_sgd(name) == is_sgd(published.settings["optim.name"]):
        return published
    return Recipe(**recipes["other_optimiser"])
