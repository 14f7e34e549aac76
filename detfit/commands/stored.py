"""A trained model, opened for a command other than `train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from detfit.config.compose import Request
from detfit.config.inherit import inherit
from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.models.build import Blueprint, rebuild_detector
from detfit.models.detector import Detector
from detfit.training.checkpoints import BEST, LAST, CheckpointFolder, read_checkpoint


@dataclass(frozen=True)
class StoredModel:
    config: Config
    blueprint: Blueprint
    weights: dict[str, Tensor]
    fingerprint: dict[str, Any]
    same_data: bool  # the request leaves the dataset's location as it was in training

    def build(self) -> Detector:
        return rebuild_detector(self.config, self.blueprint, self.weights).eval()


def open_checkpoint(request: Request, command: str) -> StoredModel:
    """`checkpoint` is a file, or a run folder, which stands for its best checkpoint."""
    if request.config.checkpoint is None:
        raise UserError(
            f"{command} needs a trained model. Add checkpoint=CKPT, or checkpoint=RUN_DIR for a run's best."
        )
    path = Path(request.config.checkpoint)
    if path.is_dir():
        folder = CheckpointFolder(path).path
        path = folder / BEST if (folder / BEST).exists() else folder / LAST
    checkpoint = read_checkpoint(path)
    stored = checkpoint.config
    same_data = not {"data.root", "data.sources"} & set(request.typed_keys)
    if not same_data:  # these paths belonged to the other dataset
        asked = request.config.plain()["data"]
        located = ("root", "sources", "format", "train", "val", "test")
        stored = stored | {"data": stored["data"] | {key: asked[key] for key in located}}
    config = inherit(request, stored, checkpoint.typed_keys, command)
    return StoredModel(config, checkpoint.blueprint, checkpoint.validated_weights, checkpoint.fingerprint, same_data)
