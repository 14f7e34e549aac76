"""Getting weights from a hub or a file, and into a model whose classes may differ."""

import json
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from detfit.datasets.numbering import matching_classes
from detfit.errors import UserError, first_line
from detfit.messages import listing
from detfit.models.detector import ClassRows, Detector

_WRAPPER_PREFIXES = re.compile(r"^((module|model|_orig_mod)\.)+")
_NUMBERS = re.compile(r"\d+")
_BATCH_COUNT = "num_batches_tracked"
_LEAST_LOADED_SHARE = 0.1


@contextmanager
def downloading(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # every hub client and HTTP library has errors of its own
        raise UserError(
            f"Cannot download the weights of {name}: {first_line(error)}\nCheck the name and the network, or {remedy}."
        ) from error


def read_tensor_file(path: Path) -> Any:
    """A .safetensors file or anything from `torch.save`, on the CPU, without running code from it."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of a checkpoint or a weights file.")
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                description = (file.metadata() or {}).get("detfit")
            tensors = safetensors.torch.load_file(path)
            return json.loads(description) | {"state_dict": tensors} if description else tensors
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # pickle, zip and safetensors each have errors of their own
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{path} holds Python objects ({found[1]}), and opening it could run code. If you trust it, load it "
                "yourself and save only its state dict."
            ) from None
        raise UserError(f"{path} is damaged or is no weights file: {first_line(error)}. Use another copy.") from error


def state_dict_in(content: Any, path: Path) -> dict[str, Tensor]:
    """The tensors of a bare state dict, or of a checkpoint that holds one under a usual name."""
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            return state_dict_in(content[key], path)
    tensors = {k: v for k, v in content.items() if isinstance(v, Tensor)} if isinstance(content, Mapping) else {}
    if not tensors:
        raise UserError(f"{path} holds no state dict. Give a checkpoint, a saved state_dict() or a .safetensors file.")
    return {str(name): tensor for name, tensor in tensors.items()}


def named_as_in(model: Detector, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename `weights` to the model's names, whatever prefixes DDP, Lightning or torch.compile gave either."""
    own = {_bare(name): name for name in model.state_dict()}
    own = {f"backbone.{name}": own[name] for name in own if name.startswith("fpn.")} | own  # as torchvision nests it
    return {own.get(_bare(name), name): tensor for name, tensor in weights.items()}


def _bare(name: str) -> str:
    return _WRAPPER_PREFIXES.sub("", name).replace("._orig_mod.", ".")


@dataclass
class LoadReport:
    loaded: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    classes: dict[str, list[str]] = field(default_factory=dict)  # by where their rows come from

    def __str__(self) -> str:
        lines = [f"loaded {len(self.loaded)} of {len(self.loaded) + len(self.fresh)} tensors"]
        lines += [f"classes {origin}: {listing(names)}" for origin, names in self.classes.items() if names]
        if self.fresh:
            lines.append(f"not loaded (absent, or in a part that does not fit whole): {listing(self.fresh)}")
        if self.unused:
            lines.append(f"not used from the file: {listing(self.unused)}")
        return "\n  ".join(lines)


def load_matching(
    model: Detector,
    weights: Mapping[str, Tensor],
    classes: Sequence[str],
    old_classes: Sequence[str] | None,
    origin: str,
    filled: tuple[str, ...] = (),
    chosen: Sequence[tuple[str, str | None]] = (),
) -> LoadReport:
    """Load the parts and layers that fit whole. Rows of the class heads move as `class_pairs` says.

    `filled` has the prefixes of parts that have other weights already, and so need none of these.
    """
    state, report = model.state_dict(), LoadReport()
    heads = model.class_rows() if old_classes is not None else {}
    pairs, misfits = class_pairs(classes, old_classes or (), chosen), misfit_prefixes(model, weights)
    fitting: dict[str, Tensor] = {}
    for name, own in state.items():
        given = None if name.startswith(misfits) else weights.get(name)
        rows = heads.get(name)
        extra_rows = rows.anchors * rows.each * (len(old_classes or ()) - len(classes)) if rows else None
        if given is not None and extra_rows is not None and given.shape == (len(own) + extra_rows, *own.shape[1:]):
            fitting[name] = _carry_rows(own, given, heads[name], pairs)
            report.classes = _by_origin(classes, pairs, matching_classes(classes, old_classes or ()))
        elif given is not None and given.shape == own.shape:
            fitting[name] = given
        if not name.endswith(_BATCH_COUNT):
            (report.loaded if name in fitting else report.fresh).append(name)
    report.unused = [name for name in weights if name not in fitting]
    wanted = [name for name in report.fresh if not name.startswith(filled)]
    if not report.loaded or len(report.loaded) < _LEAST_LOADED_SHARE * (len(report.loaded) + len(wanted)):
        raise UserError(
            f"{origin} matches almost nothing in this model: {report}\nChoose the model and backbone that it was "
            "trained with. Weights for the backbone alone go in backbone.weights."
        )
    model.load_state_dict(fitting, strict=False)
    return report


def _by_origin(classes: Sequence[str], pairs: Mapping[int, int], by_name: Mapping[int, int]) -> dict[str, list[str]]:
    return {
        "carried over by name": [classes[label] for label, old in pairs.items() if by_name.get(label) == old],
        "carried over by init_classes": [classes[label] for label, old in pairs.items() if by_name.get(label) != old],
        "that start from nothing": [name for label, name in enumerate(classes) if label not in pairs],
    }


def prefix_of(model: Detector, part: nn.Module) -> str:
    """What the names of a part's tensors begin with."""
    return next((f"{name}." for name, module in model.named_modules() if module is part), "")


def misfit_prefixes(model: Detector, weights: Mapping[str, Tensor]) -> tuple[str, ...]:
    """The parts and layers that `weights` would fill only partly, or from a network that is deeper.

    Tensors of two networks can agree in name and shape, and still mean nothing to each other.
    """
    state, heads = model.state_dict(), model.class_rows()

    def fits(name: str) -> bool:
        first_axis = 1 if name in heads else 0  # a class head may have other rows
        return name in weights and weights[name].shape[first_axis:] == state[name].shape[first_axis:]

    unfilled = [name for name in state if not name.endswith(_BATCH_COUNT) and not fits(name)]
    patterns = {_NUMBERS.sub("", name) for name in state}
    extra = [name for name in weights if name not in state and not name.endswith(_BATCH_COUNT)]
    # A further block, or statistics where the model has GroupNorm. A classifier's own last layer is neither.
    surplus = [name for name in extra if _NUMBERS.sub("", name) in patterns or name.endswith("running_var")]
    layers = [name.rpartition(".")[0] for name in unfilled + surplus]
    leaves = {name for name, module in model.named_modules() if name and not any(module.children())}
    parts = [prefix for part in model.parts() if (prefix := prefix_of(model, part))]
    misfits = [prefix for prefix in parts if any(name.startswith(prefix) for name in unfilled + surplus)]
    return (*misfits, *(f"{layer}." for layer in layers if layer in leaves))


def class_pairs(
    classes: Sequence[str], old_classes: Sequence[str], chosen: Sequence[tuple[str, str | None]]
) -> dict[int, int]:
    """{label: old label}, as `init_classes` has `chosen`, and for the other classes by name."""

    def label_of(name: str, names: Sequence[str], owner: str) -> int:
        if not (found := matching_classes([name], names)):
            raise UserError(
                f"init_classes names {name!r}, which {owner} does not have. Write [[your class, trained class]], "
                f"choosing from {listing(dict.fromkeys(names), 100)}, or set init_classes=auto."
            )
        return found[0]

    pairs = matching_classes(classes, old_classes)
    for name, old in chosen:
        pairs.pop(label := label_of(name, classes, "the dataset"), None)
        if old is not None:
            pairs[label] = label_of(old, old_classes, "the trained model")
    return dict(sorted(pairs.items()))


def _carry_rows(own: Tensor, given: Tensor, rows: ClassRows, pairs: Mapping[int, int]) -> Tensor:
    # The rows come first, and the anchors second.
    result, given = (tensor.unflatten(0, (rows.anchors, -1)).transpose(0, 1) for tensor in (own.clone(), given))
    result[: rows.before] = given[: rows.before]
    result[len(result) - rows.after :] = given[len(given) - rows.after :]
    for new, old in pairs.items():
        target, source = rows.before + new * rows.each, rows.before + old * rows.each
        result[target : target + rows.each] = given[source : source + rows.each]
    return result.transpose(0, 1).flatten(0, 1)
