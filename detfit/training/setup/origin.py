"""What `init_from` names: an earlier run or a file of weights, and what a new run takes over from it."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from detfit.config.auto import with_values
from detfit.config.compose import Request, compose
from detfit.config.environment import resolve_again, stored_interpolations
from detfit.config.inherit import require_trusted_code
from detfit.config.targets import add_to_import_path, targets_in
from detfit.errors import UserError
from detfit.inference.stored import checkpoint_path
from detfit.models.build import InitialWeights
from detfit.models.pretrained import read_tensor_file, state_dict_in
from detfit.planning import networks
from detfit.planning.rules import Choice
from detfit.runs.checkpoints import Checkpoint, checkpoint_in, is_detfit

_GROUPS = ("experiment", "model", "backbone")
_READING_KEYS = ("bands", "pixel_range")


@dataclass(frozen=True)
class Origin:
    label: str
    tensors: dict[str, Tensor]
    checkpoint: Checkpoint | None  # None for a bare file of weights

    @classmethod
    def read(cls, location: str | None) -> Self | None:
        if location is None:
            return None
        path, label = checkpoint_path(location), f"init_from={location}"
        content = read_tensor_file(path)
        if not is_detfit(content):
            return cls(label, state_dict_in(content, path), None)
        checkpoint = checkpoint_in(content, path)
        return cls(label, checkpoint.validated_weights, checkpoint)

    def training_images(self) -> list[str]:
        return (self.checkpoint.training_images() if self.checkpoint else None) or []

    def weights(self, classes: list[str], published: list[str] | None) -> InitialWeights:
        """A bare file names no classes. Its heads are taken for the dataset's, or else for the pretrained model's."""
        if self.checkpoint:
            return InitialWeights(self.label, self.tensors, self.checkpoint.spec.classes)
        is_published = published is not None and len(published) != len(classes)
        return InitialWeights(self.label, self.tensors, published if is_published else None)


def going_on_from(earlier: Checkpoint, request: Request) -> tuple[Request, list[Choice]]:
    """The request with the earlier run's task, network, reading of pixels and class ids, unless it chooses others."""
    task = earlier.config["task"]
    if task != request.config.task and not {"task", "recipe", *_GROUPS} & set(request.typed_keys):
        request = compose(request.overrides, request.config.config_dir, "train", networks.experiment_for(task))
    asked = networks.network_settings(networks.values_of(request))
    if task == request.config.task:
        request = _with_its_network(earlier, request)
    values = networks.values_of(request)
    shown = networks.network_settings(request.plain())  # without secrets
    network = {key: shown[key] for key, value in networks.network_settings(values).items() if value != asked.get(key)}
    reading = {f"data.{key}": earlier.config["data"][key] for key in _READING_KEYS}
    reading = {key: value for key, value in reading.items() if value and key in request.auto_keys}
    if "data.class_ids" in request.auto_keys and task == request.config.task:  # a class mask's ids are pixel values
        values["data"]["class_ids"] = list(zip(earlier.spec.classes, earlier.spec.category_ids, strict=True))
    request = networks.with_settings(request, with_values(values, reading))
    choice = Choice(network | reading, "as in the run that init_from names, so that its weights fit")
    return request, [choice] if choice.values else []


def _with_its_network(earlier: Checkpoint, request: Request) -> Request:
    if networks.leaves_network_open(request):
        kept = networks.chosen_network_keys(request)
    elif _repeats_options(earlier, request):
        kept = networks.typed_network_keys(request)
    else:
        return request
    source = _stored_network(earlier.config)
    has_own_backbone = source["backbone"].get("kind") == "builtin"
    if networks.chooses_backbone(kept):
        if has_own_backbone:
            return request
        asked = networks.values_of(request)["backbone"]
        if "backbone.name" in kept or asked.keys() != source["backbone"].keys():
            source["backbone"] = asked
    if lacking := sorted(kept - networks.network_settings(source).keys()):
        raise UserError(
            f"The network of init_from has no {lacking[0]}. Remove it, or choose a network with model=NAME."
        )
    if source["model"].get("kind") == "rcnn":
        if not has_own_backbone:  # what is frozen of it follows from the data
            kept |= set(networks.FREEZING)
        if source["model"]["masks"] and "model.masks" in request.auto_keys:  # the new data may have none
            kept.add("model.masks")
    return _with_its_code(earlier, request, source, kept)


def _repeats_options(earlier: Checkpoint, request: Request) -> bool:
    """As in a resume, the run's own experiment or model stands for what that run has made of it."""
    options = [f"{group}={option}" for group, option in request.options.items() if group in _GROUPS]
    return bool(options) and "recipe" not in request.typed_keys and set(options) <= set(earlier.typed_keys)


def _stored_network(stored: dict[str, Any]) -> dict[str, Any]:
    """Without the files that it was first filled from, which are not needed again."""
    network = {section: dict(stored[section]) for section in networks.SECTIONS}
    for settings in network.values():
        if "weights" in settings and "_target_" not in settings:
            settings["weights"] = None
    network["backbone"]["unfreeze_at"] = None
    return network | {"loss_group_size": stored["loss_group_size"]}


def _with_its_code(earlier: Checkpoint, request: Request, source: dict[str, Any], kept: set[str]) -> Request:
    config = request.config
    if foreign := targets_in(source, given=False) - targets_in(config.plain()):
        require_trusted_code(foreign, request, "train")
        config = config.model_copy(update={"config_dir": config.config_dir or earlier.config["config_dir"]})
        add_to_import_path(config.config_dir)
    unresolved = {key: text for key, text in stored_interpolations(source).items() if key not in kept}
    request = replace(request, config=config.storing(config.interpolations | unresolved))
    return networks.with_network(request, resolve_again(source, unresolved, config.trust_code), kept)
