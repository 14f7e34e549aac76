"""Settings that the schema accepts one by one, but that do not fit each other, the dataset or the machine."""

import math
import re
from importlib.util import find_spec

import numpy as np

from detfit.config.fields import Target
from detfit.config.schema import OWN_BACKBONE, Config, MlflowLogger, RcnnModel, TimmBackbone, WeightsAndBiasesLogger
from detfit.config.targets import check_arguments, targets_in
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.distributed.topology import Topology
from detfit.distributed.workers import require_shared_memory
from detfit.errors import UserError
from detfit.loading.flip_pairs import flipped_labels, require_safe_flips
from detfit.messages import logger
from detfit.models.build import takes_backbone
from detfit.structures.geometry import Resize
from detfit.tasks.task import task_of
from detfit.training.callbacks import check_callbacks


def check_settings(config: Config, typed_keys: list[str]) -> None:
    backbone, has_backbone = config.backbone, takes_backbone(config)
    if isinstance(config.model, RcnnModel) and config.model.weights and not config.model.coco:
        raise UserError("model.weights is for the COCO R-CNNs. Use init_from or backbone.weights.")
    if task_of(config).finds_objects and "class_masks" in (
        config.data.format,
        *(own.format for own in config.data.sources),
    ):
        raise UserError(
            "data.format=class_masks gives a class for each pixel, and no objects. Add +experiment=semantic."
        )
    if not (task_of(config).finds_objects or config.model.masks):
        raise UserError("A class for every pixel needs a model with masks. Remove model.masks=false.")
    if config.augment.copy_paste and not config.model.masks:
        raise UserError("augment.copy_paste needs masks, and this model has none. Choose another augment.")
    if backbone.unfreeze_at is not None and backbone.freeze in ([], [0]):
        raise UserError("backbone.unfreeze_at is set, but nothing is frozen. Set backbone.freeze too.")
    chosen = [key for key in typed_keys if key.partition(".")[0] == "backbone" and "freeze" not in key]
    if chosen and not has_backbone:
        raise UserError(f"{OWN_BACKBONE}: {chosen[0]}.")
    if (group := config.loss_group_size or 0) > config.pass_size:
        logger.warning(
            f"micro_batch_size={config.pass_size} does not apply to training: loss_group_size={group} images "
            f"always share a pass. For less memory, start a run with loss_group_size={config.pass_size}."
        )
    if isinstance(config.logger, MlflowLogger | WeightsAndBiasesLogger) and not find_spec(extra := config.logger.kind):
        raise UserError(f'logger={extra} needs an extra. In detfit\'s checkout: pip install ".[{extra}]"')
    if config.batch_norm == "live":
        logger.warning(
            "batch_norm=live gives up the same result on any rank count: an image's loss now depends on the images "
            "that share its pass, and the running statistics are rank 0's. A resume still sees the same samples."
        )
    for target in (config.logger, config.trainer.profiler):
        if isinstance(target, Target):
            check_arguments(target)
    check_callbacks(config.callbacks)


def refuse_frozen_noise(config: Config, typed_keys: list[str]) -> None:
    """For a new run, unless its command asks for just that."""
    backbone = config.backbone
    untrained = isinstance(backbone, TimmBackbone) and not (backbone.pretrained or backbone.weights or config.init_from)
    stays_frozen = backbone.freeze not in ([], [0]) and "backbone.freeze" not in typed_keys
    if untrained and stays_frozen and takes_backbone(config):
        raise UserError("The backbone is not pretrained, so its frozen part would stay random. Set backbone.freeze=0.")


def check_dataset(config: Config, dataset: Dataset) -> None:
    dataset.require_trainable(config.model.masks)
    flipped_labels(dataset.classes, config.augment)  # for its errors
    require_safe_flips(dataset.classes, config)
    task, sources = task_of(config), dataset.splits["val"].sources
    scopes = ["val", *(f"val/{source.name}" for source in sources if len(sources) > 1)]
    logged = [f"{scope}/{name}" for scope in scopes for name in task.metric_names]
    logged += [f"val/{metric}/{name}" for metric in task.class_metric_names for name in dataset.classes]
    others = r"train/(lr|grad_norm)|(train|val)/loss(_\w+)?"
    # Users' own code can log any name, which shows only at the first validation.
    if config.monitor not in logged and not re.fullmatch(others, config.monitor) and not targets_in(config.plain()):
        raise UserError(f"val.monitor={config.val.monitor} is never logged. Use val/{task.headlines[-1]} or the like.")


def check_shared_memory(
    split: Split, resize: Resize, crop: float | None, images: int, workers: int | None, topology: Topology
) -> None:
    """For loader items of `images` uint8 images of the split's usual size. Boxes and masks add little."""
    height, width = np.median(split.images.sizes, axis=0).astype(int).tolist()
    longest = (crop or 1) * resize.size if crop or resize.tile else math.inf
    pixels = math.prod(min(side, longest) for side in resize.resized((height, width)))
    require_shared_memory(3 * images * math.ceil(pixels), workers, topology)
