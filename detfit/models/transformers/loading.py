"""Reading a transformers detector from the hub or a folder, and building its network for other classes."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from detfit.config.schema import TransformersModel
from detfit.errors import UserError
from detfit.messages import listing
from detfit.models.pretrained import downloading
from detfit.models.transformers.detr_decoder import tap_layers

FAMILIES = ("detr", "d_fine", "rf_detr")
_QUERY_ROWS = re.compile(r"\.(query_position_embeddings|query_feat|reference_point_embed|weight_embedding)\.weight$")


def describe(config: TransformersModel) -> dict[str, Any]:
    """The network's config and its processor's settings, as plain values. With them it is built without a download."""
    _quieten()
    with downloading(config.name, _remedy(config.name)):
        network = transformers.AutoConfig.from_pretrained(config.name, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(config.name, trust_remote_code=False)
    if network.model_type not in FAMILIES:
        raise UserError(f"model.name={config.name} is a {network.model_type} model. Choose one of {listing(FAMILIES)}.")
    if config.masks and not any(name.endswith("InstanceSegmentation") for name in network.architectures or ()):
        raise UserError(f"model.name={config.name} has no mask head. Set model.masks=false, or use model=rf_detr_seg.")
    size, shortest = processor.size, processor.size.get("shortest_edge")
    return {
        "config": json.loads(network.to_json_string(use_diff=False)),
        "classes": [network.id2label.get(label, "N/A") for label in range(network.num_labels)],
        "mean": list(processor.image_mean) if processor.do_normalize else [0.0] * 3,
        "std": list(processor.image_std) if processor.do_normalize else [1.0] * 3,
        "antialias": network.model_type != "rf_detr",
        "resize": "shortest" if shortest else "stretch",
        "size": shortest or size.get("height") or size.get("max_height") or size["longest_edge"],
    }


def pretrained_weights(config: TransformersModel, description: dict[str, Any]) -> dict[str, Tensor]:
    with downloading(config.name, _remedy(config.name)):
        network = _network_class(description, config.masks).from_pretrained(config.name)
    state = network.state_dict()
    # D-FINE lists its heads twice, and runs those in its decoder.
    return {f"network.{name}": state.get(f"model.decoder.{name}", tensor) for name, tensor in state.items()}


def with_queries(weights: Mapping[str, Tensor], count: int | None, description: dict[str, Any]) -> dict[str, Tensor]:
    """The learned queries for `count` of them. Further ones begin as copies, and training tells them apart."""
    settings = description["config"]
    count, groups = count or settings["num_queries"], settings.get("group_detr", 1)

    def resized(rows: Tensor) -> Tensor:
        by_group = rows.unflatten(0, (groups, -1))
        return by_group[:, torch.arange(count) % by_group.shape[1]].flatten(0, 1)

    return {name: resized(tensor) if _QUERY_ROWS.search(name) else tensor for name, tensor in weights.items()}


def new_network(config: TransformersModel, description: dict[str, Any], classes: Sequence[str]) -> Any:
    """Always built from its config, first time or resumed, so that it has the same parameters in the same order."""
    _quieten()
    network_class = _network_class(description, config.masks)
    settings = description["config"] | {"id2label": dict(enumerate(classes)), "label2id": None}
    settings["auxiliary_loss"] = config.auxiliary_loss
    settings["num_queries"] = config.queries or settings["num_queries"]
    is_d_fine = settings["model_type"] == "d_fine"
    if is_d_fine:
        # Left alone, a fresh D-FINE ties all layers' heads to the first, though trained ones differ, and keeps
        # anchors for one image size.
        settings |= {"tie_word_embeddings": False, "anchor_image_size": None, "eval_size": None}
    network = network_class(network_class.config_class.from_dict(json.loads(json.dumps(settings))))
    if settings["model_type"] == "detr" and config.auxiliary_loss:
        tap_layers(network.model.decoder)
    if is_d_fine:
        network.class_embed, network.bbox_embed = network.model.decoder.class_embed, network.model.decoder.bbox_embed
    return network


def _network_class(description: dict[str, Any], masks: bool) -> Any:
    family = description["config"]["model_type"]
    if family == "rf_detr":
        return transformers.RfDetrForInstanceSegmentation if masks else transformers.RfDetrForObjectDetection
    return transformers.DetrForObjectDetection if family == "detr" else transformers.DFineForObjectDetection


def _remedy(name: str) -> str:
    files = "config.json, preprocessor_config.json and model.safetensors"
    return (
        f"copy the model's {files} from huggingface.co to {Path(name).absolute()}, or to a folder given as model.name"
    )


def _quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
