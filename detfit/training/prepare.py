"""Everything that is decided once, before any rank starts: the config, the data, the first weights, the folder."""

import math
from contextlib import ExitStack
from pathlib import Path

from detfit.config.compose import Request
from detfit.config.inherit import changes, inherit
from detfit.config.schema import OWN_BACKBONE, Config, Kind, TimmBackbone
from detfit.config.targets import targets_in
from detfit.data.augment import flipped_labels, warn_of_sided_classes
from detfit.data.dataset import Dataset
from detfit.data.intake import announce, load_dataset
from detfit.data.plan import Timeline, images_per_epoch, steps_per_epoch
from detfit.distributed.topology import Topology
from detfit.errors import UserError
from detfit.evaluation.scoring import FIGURES
from detfit.messages import logger
from detfit.models.build import (
    Blueprint,
    InitialWeights,
    build_detector,
    checkpoint_activations,
    describe_network,
    rebuild_detector,
    resize_for,
    takes_backbone,
)
from detfit.models.pretrained import read_tensor_file, state_dict_in
from detfit.structures import Resize
from detfit.training.checkpoints import Checkpoint, is_detfit
from detfit.training.freezing import frozen_parameters
from detfit.training.job import Job, RunState, TrainResult, monitored_key, sharing_for
from detfit.training.loggers import check_plugins
from detfit.training.precision import resolve_precision
from detfit.training.records import SYSTEM, append_rows
from detfit.training.resuming import Origin, find_origin, go_on, refuse_changed_recipe, restore_folder
from detfit.training.run_folder import locked, new_folder, write_config

_SMALLEST_AUTOMATIC_SIZE = 128


def prepare(request: Request, topology: Topology, held: ExitStack) -> Job | TrainResult:
    """The job to run, or the result if there is nothing left to do. The run folder stays locked by `held`."""
    origin = find_origin(request.config, held)
    config, checkpoint = request.config, origin.checkpoint
    if checkpoint is not None:
        config = inherit(request, checkpoint.config, checkpoint.typed_keys, "train")
        refuse_changed_recipe(checkpoint, config)
        if result := _already_done(origin, checkpoint, config):
            return result
    _check_settings(config, request)

    dataset = load_dataset(config.data)
    announce(dataset)
    _check_dataset(config, dataset)
    fingerprint, epoch_steps = dataset.fingerprint(), steps_per_epoch(dataset.splits["train"], config.batch_size)
    if checkpoint is None:
        timeline, state = Timeline(epoch_steps, config.epochs), RunState()
        usual_objects = float(dataset.splits["train"].objects_per_image().mean())
        blueprint = Blueprint(
            list(dataset.classes), dataset.category_ids, dataset.max_detections, usual_objects, describe_network(config)
        )
        config = config.model_copy(
            update={"image_size": config.image_size or _automatic_size(resize_for(config, blueprint), dataset)}
        )
        model = build_detector(config, blueprint, initial_weights(config))
    else:
        timeline, state = go_on(checkpoint, config, fingerprint, epoch_steps)
        blueprint = checkpoint.blueprint
        model = rebuild_detector(config, blueprint, checkpoint.weights)
    frozen_parameters(model, config)  # for its errors
    if config.gradient_checkpointing:
        checkpoint_activations(model)  # likewise

    folder = origin.folder
    if folder is None:
        held.enter_context(locked(folder := new_folder("train")))
    config = config.model_copy(update={"run_dir": str(folder)})
    typed_keys = list(dict.fromkeys([*(checkpoint.typed_keys if checkpoint else ()), *request.typed_keys]))
    step, path = (checkpoint.step, checkpoint.path) if checkpoint else (0, None)
    job = Job(config, typed_keys, dataset, fingerprint, blueprint, timeline, model.state_dict(), state, step, path)
    restore_folder(origin, folder, config.save.keep)
    write_config(folder, config)
    _announce_start(job, topology, checkpoint)
    if topology.gpus and (config.data.root or config.data.sources) and "+experiment=coco_seg" in request.overrides:
        logger.info("coco_seg is sized for a laptop. On a GPU, +experiment=coco_seg_r50 starts from COCO weights.")
    return job


def initial_weights(config: Config) -> InitialWeights | None:
    if config.init_from is None:
        return None
    path, origin = Path(config.init_from), f"init_from={config.init_from}"
    content = read_tensor_file(path)
    if is_detfit(content):
        checkpoint = Checkpoint.parse(content, path)
        return InitialWeights(origin, checkpoint.validated_weights, checkpoint.blueprint.classes)
    return InitialWeights(origin, state_dict_in(content, path), None)


def _already_done(origin: Origin, checkpoint: Checkpoint, config: Config) -> TrainResult | None:
    folder = origin.folder or origin.source_folder or checkpoint.path.parent
    result = TrainResult.of(folder, checkpoint.step, checkpoint.state, config.epochs)
    if result.finished:
        how = (
            "It stopped early; go on from it with init_from."
            if checkpoint.state.stopped_early
            else "A larger epochs extends it."
        )
        logger.info(f"The run is already finished, at step {checkpoint.step}. {how}")
    elif config.stop_at_step is not None and config.stop_at_step <= checkpoint.step:
        logger.info(
            f"The run is already at step {checkpoint.step}, so stop_at_step={config.stop_at_step} leaves nothing to do."
        )
    else:
        return None
    if origin.folder is not None:
        restore_folder(origin, origin.folder, config.save.keep)
    return result


def _check_settings(config: Config, request: Request) -> None:
    monitor = monitored_key(config)
    kinds = ("bbox", "segm") if config.model.masks else ("bbox",)
    parts = monitor.split("/")
    built_in = parts[0] == "val" and {f"{kind}_{figure}" for kind in kinds for figure in FIGURES} & set(parts[1:3])
    if not built_in and not targets_in(config.plain()):
        raise UserError(
            f"val.monitor={config.val.monitor} is not a figure of this run. Use val/{kinds[-1]}_ap or the like."
        )
    if config.augment.copy_paste and not config.model.masks:
        raise UserError("augment.copy_paste needs masks, and this model has none. Choose another augment.")
    if config.backbone.unfreeze_at is not None and config.backbone.freeze in ([], [0]):
        raise UserError("backbone.unfreeze_at is set, but nothing is frozen. Set backbone.freeze too.")
    chosen = [key for key in request.typed_keys if key.partition(".")[0] == "backbone" and "freeze" not in key]
    if chosen and not takes_backbone(config):
        raise UserError(f"{OWN_BACKBONE}: {chosen[0]}.")
    backbone = config.backbone
    untrained = isinstance(backbone, TimmBackbone) and not (backbone.pretrained or backbone.weights or config.init_from)
    if untrained and takes_backbone(config) and backbone.freeze not in ([], [0]):
        logger.warning(
            "The backbone is not pretrained, and backbone.freeze keeps some of it random. Set backbone.freeze=0."
        )
    check_plugins(config)


def _check_dataset(config: Config, dataset: Dataset) -> None:
    if "train" not in dataset.splits:
        raise UserError("The dataset has no training split. Name its annotations with data.train.annotations.")
    for split in ("train", "val"):
        dataset.require_objects(split, config.model.masks)
    flipped_labels(dataset.classes, config.augment)  # for its errors
    warn_of_sided_classes(dataset.classes, config.augment)


def _automatic_size(default: Resize, dataset: Dataset) -> int:
    """The model's default, but where that would only enlarge every image, the largest side there is."""
    if default.rule != "longest":
        return default.size
    largest = 32 * math.ceil(dataset.splits["train"].images.sizes.max() / 32)
    return min(default.size, max(largest, _SMALLEST_AUTOMATIC_SIZE))


def _announce_start(job: Job, topology: Topology, checkpoint: Checkpoint | None) -> None:
    config, precision = job.config, resolve_precision(job.config, bool(topology.gpus))
    changed = [str(change) for change in changes(checkpoint.config, config, Kind.OPERATIONAL)] if checkpoint else []
    if checkpoint is not None:
        logger.info(
            f"Resuming {checkpoint.path} at step {checkpoint.step}." + "".join(f"\n  changed {c}" for c in changed)
        )
    images = min(config.batch_size, sum(images_per_epoch(job.dataset.splits["train"])))
    sharing = sharing_for(config, topology.ranks)
    shares, device = sharing.shares(images), "GPU" if topology.gpus else "CPU"
    logger.info(
        f"Run folder: {job.run_dir}\n{config.epochs} epochs of {job.timeline.steps_per_epoch} steps, image_size "
        f"{config.image_size}, {precision}. {topology.ranks} {device} rank{'s' * (topology.ranks > 1)}; "
        f"a step's {images} images are shared out as {shares}."
    )
    if 0 in shares:
        smaller = "loss_group_size" if config.loss_group_size else "micro_batch_size"
        logger.warning(
            f"{shares.count(0)} of {topology.ranks} ranks are idle. The result is the same, but no faster: use "
            f"{topology.ranks - shares.count(0)} devices, or start a run with a larger batch_size"
            + (f" or a smaller {smaller}." if sharing.whole_passes else ".")
        )
    start = {
        "event": "start",
        "step": job.first_step,
        "ranks": topology.ranks,
        "device": device,
        "precision": precision,
    }
    append_rows(job.run_dir / SYSTEM, [start | {"changes": changed}])
