"""A trained model, opened for a command other than `train`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from detfit.config.compose import Request, compose
from detfit.config.inherit import inherit
from detfit.config.schema import Config
from detfit.datasets.dataset import COCO_MAX_DETECTIONS
from detfit.datasets.numbering import matching_classes
from detfit.errors import UserError
from detfit.images.scaling import Scaling
from detfit.messages import listing, logger
from detfit.models.build import ModelSpec, build_detector, describe_network, pretrained_classes, rebuild_detector
from detfit.models.detector import Detector
from detfit.planning.networks import experiment_for
from detfit.runs.checkpoints import BEST, LAST, CheckpointFolder, read_checkpoint
from detfit.runs.identity import Identity
from detfit.runs.migrations import migrate_config
from detfit.runs.mirror import local_copy
from detfit.runs.store import file_name
from detfit.runtime.engines import OnnxRuntime
from detfit.runtime.onnx_runner import OnnxRunner
from detfit.structures.thresholds import Thresholds
from detfit.tasks.card import ModelCard, Tiles
from detfit.tasks.task import task_of

_WITHOUT_VALIDATION = Thresholds(0.5)
_FIXED_IN_A_GRAPH = re.compile(r"(image_size|tiles\.size|backbone\b.*|model\b(?!\.max_detections).*)")


@dataclass(frozen=True)
class StoredModel:
    config: Config
    spec: ModelSpec
    weights: dict[str, Tensor]
    fingerprint: dict[str, Any]
    same_data: bool  # the request leaves the dataset's location as it was in training
    thresholds: Thresholds = _WITHOUT_VALIDATION
    trained_on: Sequence[str] | None = ()  # fingerprints of its training images; None if the checkpoint has no record
    training_data: dict[str, Any] = field(default_factory=dict)  # the `data` section of its run
    locates_dataset: bool = True  # in an export, that section has no paths
    run: Identity | None = None  # None for a pretrained model
    graph: Path | None = None  # an ONNX file. It has no `weights`, and the config does not describe its network
    wanted: frozenset[int] | None = None  # the labels that a prediction reports; None: all

    @property
    def classes(self) -> list[str]:
        return self.spec.classes

    @property
    def card(self) -> ModelCard:
        config, tiles = self.config, self.config.tiles
        return ModelCard(
            config.task,
            self.spec.classes,
            self.spec.category_ids,
            config.model.masks,
            self.thresholds if task_of(config).finds_objects else None,
            Tiles(tiles.size, tiles.overlap, tiles.whole_image > 0),
            config.data.exif == "apply",
            Scaling.of(config.data),
            config.model.max_detections if task_of(config).finds_objects else None,
            self.wanted,
            self.spec.palette,
        )

    def build(self, max_detections: int | None = None) -> Detector:
        spec = replace(self.spec, max_detections=max_detections or self.spec.max_detections)
        return rebuild_detector(self.config, spec, self.weights).eval()


def checkpoint_path(given: str) -> Path:
    """A run folder stands for its best checkpoint."""
    if not Path(given).is_dir():
        return local_copy(given)
    folder = CheckpointFolder(Path(given)).path
    return folder / BEST if (folder / BEST).exists() else folder / LAST


def is_onnx(location: str) -> bool:
    return file_name(location).lower().endswith(".onnx")


def open_model(request: Request, command: str, checkpoint: str | None, threshold: float | None = None) -> StoredModel:
    """Without a checkpoint, the pretrained model of the request. `threshold` replaces those of the run."""
    if checkpoint is None:
        model = _open_pretrained(request.config, command)
    else:
        model = (_open_onnx if is_onnx(checkpoint) else _open_checkpoint)(request, command, checkpoint)
    if threshold is not None:
        model = replace(model, thresholds=model.card.thresholds_for(threshold))
    if command == "predict" and (names := request.config.data.classes) and "data.classes" in request.typed_keys:
        model = replace(model, wanted=_labels_of(names, model.classes))
    return model


def _labels_of(names: Sequence[str], classes: list[str]) -> frozenset[int]:
    labels = matching_classes(names, classes)
    if unknown := [name for number, name in enumerate(names) if number not in labels]:
        raise UserError(f"The model does not know {listing(unknown)}. Set data.classes to some of {listing(classes)}.")
    return frozenset(labels.values())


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
    config, same_data = _config_for(request, command, checkpoint.config, checkpoint.typed_keys)
    metrics, key = checkpoint.state.last_validation, "val/best_f1_threshold"
    classes = enumerate(checkpoint.spec.classes)
    by_label = {label: metrics[f"{key}/{name}"] for label, name in classes if f"{key}/{name}" in metrics}
    return StoredModel(
        config,
        checkpoint.spec,
        checkpoint.validated_weights,
        checkpoint.fingerprint,
        same_data,
        Thresholds(metrics.get(key, _WITHOUT_VALIDATION.common), by_label),
        checkpoint.trained_on if command == "predict" else checkpoint.training_images(),  # that may read a dataset
        checkpoint.config["data"],
        checkpoint.locates_dataset,
        checkpoint.run,
    )


def _open_onnx(request: Request, command: str, location: str) -> StoredModel:
    """Its config is its task's default one, with what the file says about reading images and about its predictions."""
    if fixed := [key for key in request.typed_keys if _FIXED_IN_A_GRAPH.fullmatch(key)]:
        raise UserError(f"An ONNX file has {listing(fixed)} built in. Give that to `detfit export`, with a checkpoint.")
    path = local_copy(location)
    engine = OnnxRuntime(path, threads=1)
    runner = OnnxRunner(engine)
    card, training = runner.card, engine.about.get("training", {})
    if not training and command != "predict":
        logger.warning(
            f"{location} does not record its training images, so none is left out. Export it again for that."
        )
    stored = compose([f"+experiment={experiment_for(card.task)}"]).config.plain()
    stored["tiles"] |= {"size": card.tiles.size, "overlap": card.tiles.overlap}
    if not card.tiles.whole_image:
        stored["tiles"]["whole_image"] = 0
    stored["model"] |= {"masks": card.masks, "max_detections": card.max_detections}
    stored["data"] = training.get("data") or stored["data"] | card.scaling._asdict()
    stored = migrate_config(stored)
    config, same_data = _config_for(request, command, stored, [])
    return StoredModel(
        config,
        ModelSpec(card.classes, card.category_ids, runner.caps[0].detections, palette=card.palette),
        {},
        training.get("dataset", {}),
        same_data,
        card.thresholds or _WITHOUT_VALIDATION,
        training.get("trained_on", ()),
        stored["data"],
        training.get("locates_dataset", False),
        Identity(**engine.about["run"]) if engine.about.get("run") else None,
        path,
    )


def _config_for(request: Request, command: str, stored: dict[str, Any], typed: Sequence[str]) -> tuple[Config, bool]:
    """With whether the request leaves the dataset's location as it was."""
    same_data = not {"data.root", "data.sources"} & set(request.typed_keys)
    same_data &= not any(re.match(r"data\.\w+\.dataset", key) for key in request.typed_keys)
    if not same_data:  # these paths belonged to the other dataset
        asked = request.config.plain()["data"]
        located = ("root", "sources", "format", "train", "val", "test", "repair", "ignore_problems", "class_field")
        stored = stored | {"data": stored["data"] | {key: asked[key] for key in located}}
    return inherit(request, stored, typed, command), same_data
