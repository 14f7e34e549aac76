"""What only a new run has to work out: its network, its plan, and the weights that it starts from."""

from typing import Any, NamedTuple

from detfit.config.auto import with_values
from detfit.config.checking import check
from detfit.config.compose import Request
from detfit.config.schema import Config, CustomModel, TransformersModel
from detfit.datasets.dataset import Dataset
from detfit.datasets.intake import announce
from detfit.datasets.numbering import is_background, kept_ids, matching_classes
from detfit.datasets.scaling_choice import settle_scaling
from detfit.errors import UserError
from detfit.loading.step_plan import repeats_for, steps_per_epoch
from detfit.messages import listing, logger
from detfit.models import build
from detfit.models.build import InitialWeights, ModelSpec
from detfit.planning.detectors import rate_for_known_classes, with_detector_of_size
from detfit.planning.plan import Plan, default_size, follows_size, make_plan
from detfit.planning.rules import Choice
from detfit.planning.statistics import Statistics
from detfit.runs.checkpoints import Checkpoint
from detfit.tasks.task import task_of
from detfit.training.setup.checks import check_dataset, check_settings, refuse_frozen_noise
from detfit.training.setup.class_pairs import Pairing, pair_classes
from detfit.training.setup.limits import as_dev_run
from detfit.training.setup.origin import Origin, going_on_from


class NewRun(NamedTuple):
    config: Config
    dataset: Dataset
    network: dict[str, Any] | None  # a hub model's description
    weights: InitialWeights | None
    trained_on: list[str]  # fingerprints of the images that these weights have been trained on


def new_run(request: Request, on_gpu: bool) -> NewRun:
    origin = Origin.read(request.config.init_from)
    earlier, taken_over = origin.checkpoint if origin else None, list[Choice]()
    if earlier:
        request, taken_over = going_on_from(earlier, request)
    dataset = settle_scaling(task_of(request.config).load_dataset(request.config.data), request.auto_keys)
    announce(dataset)
    plan = plan_run(request, dataset, on_gpu, earlier)
    config, network = as_dev_run(plan.config), plan.network
    if choices := [*taken_over, *plan.choices]:
        logger.info(str(plan._replace(choices=choices)))
    refuse_frozen_noise(config, request.typed_keys)
    check_settings(config, request.typed_keys)
    check_dataset(config, dataset)

    weights: InitialWeights | None
    if origin:
        weights = origin.weights(list(dataset.classes), build.pretrained_classes(config, network))
    else:
        weights = build.pretrained_weights(config, network)
    if weights and weights.classes and "init_classes" in request.auto_keys:
        pairing = _pairing(config, dataset, network, weights, trust_names=earlier is not None)
        config = _with_choice(config, pairing.choice)
        if "optim.lr" in request.auto_keys and not config.init_from:
            train = dataset.splits["train"]
            steps = config.epochs * steps_per_epoch(train, config.batch_size, repeats_for(train, config))
            config = _with_choice(config, rate_for_known_classes(config.optim.lr, steps, pairing.mean_score))
    return NewRun(config, dataset, network, weights, origin.training_images() if origin else [])


def plan_run(request: Request, dataset: Dataset, on_gpu: bool, earlier: Checkpoint | None = None) -> Plan:
    """`earlier` is the checkpoint of `init_from`."""
    if "size" in request.typed_keys and not follows_size(request.auto_keys):
        raise UserError("size has no effect on this recipe. Remove it, or use +experiment=coco_seg or coco_det.")
    dataset.require_trainable(masks=False)
    detector: list[Choice] = []
    if request.config.init_from is None:
        size = default_size(on_gpu) if "size" in request.auto_keys else request.config.size
        request, detector = with_detector_of_size(request, size, Statistics.of(dataset))
    config, network = request.config, _describe(request.config, earlier)
    default = build.resize_for(config, ModelSpec([], [], 0, network=network))
    # With none of its classes, the earlier model is only a good start for another problem.
    telling = [name for name in dataset.classes if not is_background(name)]
    goes_on = earlier is not None and bool(matching_classes(telling, earlier.spec.classes))
    before = earlier.config if earlier and goes_on and earlier.config["task"] == config.task else None
    task = task_of(config)
    plan = make_plan(config, request.auto_keys, task.rules, dataset, default, on_gpu, before, network, task.sizes)
    return Plan(plan.config.storing(config.interpolations), [*detector, *plan.choices], network)


def model_spec(config: Config, dataset: Dataset, network: dict[str, Any] | None) -> ModelSpec:
    classes, own_ids = list(dataset.classes), dataset.category_ids
    ids = kept_ids(classes, own_ids, config.data.class_ids)
    if moved := [
        f"{name} {new} (not {own})" for name, own, new in zip(classes, own_ids, ids, strict=True) if own != new
    ]:
        logger.warning(
            f"The dataset numbers its classes differently from the earlier model, whose ids the new one keeps: "
            f"{listing(moved)}. Only eval's files follow the dataset. For its ids everywhere, add 'data.class_ids=[]'."
        )
    usual = float(dataset.splits["train"].objects_per_image().mean())
    colours = dataset.splits["train"].sources[0].palette
    palette = [list(colours.get(own, (0, 0, 0))) for own in own_ids] if colours else None  # type: ignore[arg-type]
    return ModelSpec(classes, ids, dataset.max_detections_in(config.tiles.size), usual, network, palette)


def _describe(config: Config, earlier: Checkpoint | None) -> dict[str, Any] | None:
    """The earlier run's hub model needs neither the hub nor its folder."""
    model = config.model
    if earlier and isinstance(model, TransformersModel):
        stored = earlier.config["model"]
        if (stored.get("name"), stored["masks"]) == (model.name, model.masks):
            return earlier.spec.network
    return build.describe_network(config)


def _pairing(
    config: Config, dataset: Dataset, network: dict[str, Any] | None, weights: InitialWeights, trust_names: bool
) -> Pairing:
    known = weights.classes or []
    if trust_names and len(matching_classes(dataset.classes, known)) == len(dataset.classes):
        return Pairing(Choice({}, ""), 0.0)
    spec, model = ModelSpec(known, [], dataset.max_detections_in(config.tiles.size), network=network), None
    # Only boxes can be compared, and a user's own model may not run on a CPU.
    if task_of(config).finds_objects and not isinstance(config.model, CustomModel):
        model = build.untouched_detector(config, spec, weights)
    resize = build.resize_for(config, spec, model.pad_multiple if model else 1)
    return pair_classes(dataset, known, model, resize, trust_names)


def _with_choice(config: Config, choice: Choice) -> Config:
    if choice.reason:
        logger.info(Plan(config, [choice]).table())
    return check(with_values(config.model_dump(mode="json"), choice.values)).storing(config.interpolations)
