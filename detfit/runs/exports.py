"""A checkpoint as a small file of weights, for other machines and other people."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from detfit.config.checking import check, flatten, nest
from detfit.config.compose import compose
from detfit.config.fields import Kind
from detfit.config.secrets import hide_secrets, is_argument, map_leaves
from detfit.runs.checkpoints import Checkpoint, describe

_FOR_INFERENCE = ("micro_batch_size", "trainer.precision", "val.engine")
_WEIGHTS_KEYS = ("model.weights", "backbone.weights")


def weights_file(checkpoint: Checkpoint) -> bytes:
    """The validated weights as safetensors. The metadata has the recipe, and nothing of the training machine."""
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in checkpoint.validated_weights.items()}
    config = recipe_only(checkpoint.config)
    description = describe(
        checkpoint.run,
        config,
        checkpoint.typed_keys,
        checkpoint.spec,
        checkpoint.fingerprint,
        checkpoint.training_images(),
        checkpoint.timeline,
    )
    description["blueprint"] = map_leaves(description["blueprint"], _without_model_folder)
    description["state"] = asdict(checkpoint.state) | {"unreadable": []}
    description["locates_dataset"] = checkpoint.locates_dataset and config["data"] == checkpoint.config["data"]
    metadata = {"global_step": checkpoint.step, "detfit": description}
    return safetensors.torch.save(tensors, {"detfit": json.dumps(metadata)})


def recipe_only(stored: dict[str, Any]) -> dict[str, Any]:
    """Every other key gets its default, so a key that is added later cannot carry a path or a server out."""
    config, defaults = check(stored), flatten(compose([]).config.plain())
    values = {key: value for key, value in defaults.items() if config.kind_of(key) is not Kind.RECIPE}
    values = {key: value for key, value in values.items() if key not in _WEIGHTS_KEYS}
    for key, value in flatten(stored).items():
        if key in _WEIGHTS_KEYS and not is_argument(stored, key):
            values[key] = None
        elif config.kind_of(key) is Kind.RECIPE or key in _FOR_INFERENCE:
            values[key] = value
    values["augment.transforms"] = []
    if values.get("model.kind") == "transformers":
        values["model.name"] = _without_model_folder("_name_or_path", values["model.name"])
    return hide_secrets(nest(values), {})


def _without_model_folder(key: str, value: Any) -> Any:
    """A hub model can be loaded from a folder, and its config then names that folder."""
    is_folder = key.endswith("_name_or_path") and isinstance(value, str) and Path(value).is_absolute()
    return Path(value).name if is_folder else value
