"""A trained model, opened for a command other than `train`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from detfit.config.compose import Request
from detfit.config.inherit import inherit
from detfit.config.schema import Config
from detfit.datasets.dataset import COCO_MAX_DETECTIONS
from detfit.errors import UserError
from detfit.models.build import ModelSpec, build_detector, describe_network, pretrained_classes, rebuild_detector
from detfit.models.detector import Detector
from detfit.runs.checkpoints import BEST, LAST, CheckpointFolder, read_checkpoint
from detfit.runs.identity import Identity
from detfit.runs.mirror import local_copy

_THRESHOLD_WITHOUT_VALIDATION = 0.5


@dataclass(frozen=True)
class StoredModel:
    config: Config
    spec: ModelSpec
    weights: dict[str, Tensor]
    fingerprint: dict[str, Any]
    same_data: bool  # the request leaves the dataset's location as it was in training
    threshold: float = _THRESHOLD_WITHOUT_VALIDATION  # the least score that is kept
    trained_on: Sequence[str] | None = ()  # fingerprints of its training images; None if the checkpoint has no record
    training_data: dict[str, Any] = field(default_factory=dict)  # the `data` section of its run
    locates_dataset: bool = True  # in an export, that section has no paths
    run: Identity | None = None  # None for a pretrained model

    @property
    def classes(self) -> list[str]:
        return self.spec.classes

    def build(self) -> Detector:
        return rebuild_detector(self.config, self.spec, self.weights).eval()


def checkpoint_path(given: str) -> Path:
    """A run folder stands for its best checkpoint."""
    if not Path(given).is_dir():
        return local_copy(given)
    folder = CheckpointFolder(Path(given)).path
    return folder / BEST if (folder / BEST).exists() else folder / LAST


def open_model(request: Request, command: str, checkpoint: str | None, threshold: float | None = None) -> StoredModel:
    """Without a checkpoint, the pretrained model of the request. `threshold` replaces the run's best-F1 one."""
    model = _open_checkpoint(request, command, checkpoint) if checkpoint else _open_pretrained(request.config, command)
    return model if threshold is None else replace(model, threshold=threshold)


def _open_pretrained(config: Config, command: str) -> StoredModel:
    network = describe_network(config)
    classes = pretrained_classes(config, network)
    if classes is None:
        raise UserError(
            f"This model is not pretrained, and {command} has no checkpoint. Add checkpoint=CKPT (a run folder stands "
            "for its best), or choose a pretrained model such as model=detr."
        )
    # torchvision's classes are COCO's ids from 1, and a hub model's are its labels.
    ids: list[int | str] = [label + (network is None) for label in range(len(classes))]
    spec = ModelSpec(classes, ids, COCO_MAX_DETECTIONS, network=network)
    return StoredModel(config, spec, build_detector(config, spec).state_dict(), {}, same_data=False)


def _open_checkpoint(request: Request, command: str, location: str) -> StoredModel:
    checkpoint = read_checkpoint(checkpoint_path(location))
    stored = checkpoint.config
    same_data = not {"data.root", "data.sources"} & set(request.typed_keys)
    same_data &= not any(re.match(r"data\.\w+\.dataset", key) for key in request.typed_keys)
    if not same_data:  # these paths belonged to the other dataset
        asked = request.config.plain()["data"]
        located = ("root", "sources", "format", "train", "val", "test", "repair", "ignore_problems", "class_field")
        stored = stored | {"data": stored["data"] | {key: asked[key] for key in located}}
    config = inherit(request, stored, checkpoint.typed_keys, command)
    threshold = checkpoint.state.last_validation.get("val/best_f1_threshold", _THRESHOLD_WITHOUT_VALIDATION)
    return StoredModel(
        config,
        checkpoint.spec,
        checkpoint.validated_weights,
        checkpoint.fingerprint,
        same_data,
        threshold,
        checkpoint.trained_on if command == "predict" else checkpoint.training_images(),  # that may read a dataset
        checkpoint.config["data"],
        checkpoint.locates_dataset,
        checkpoint.run,
    )
