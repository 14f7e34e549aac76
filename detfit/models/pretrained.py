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
            f"Cannot download the weights of {name}: {first_line(error)}\n"
            f"Check the name and the network, or set {remedy}."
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
    carried_classes: list[str] | None = None

    def __str__(self) -> str:
        lines = [f"loaded {len(self.loaded)} of {len(self.loaded) + len(self.fresh)} tensors"]
        if self.carried_classes is not None:
            lines.append(f"classes carried over by name: {listing(self.carried_classes) or 'none'}")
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
) -> LoadReport:
    """Load the parts and layers that fit whole. Rows of the class heads move with their names in `old_classes`.

    `filled` has the prefixes of parts that have other weights already, and so need none of these.
    """
    state, report = model.state_dict(), LoadReport()
    heads = model.class_rows() if old_classes is not None else {}
    pairs, misfits = matching_classes(classes, old_classes or ()), misfit_prefixes(model, weights)
    fitting: dict[str, Tensor] = {}
    for name, own in state.items():
        given = None if name.startswith(misfits) else weights.get(name)
        extra_rows = heads[name].each * (len(old_classes or ()) - len(classes)) if name in heads else None
        if given is not None and extra_rows is not None and given.shape == (len(own) + extra_rows, *own.shape[1:]):
            fitting[name] = _carry_rows(own, given, heads[name], pairs)
            report.carried_classes = [classes[new] for new in pairs]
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


def matching_classes(classes: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """{label in `classes`: label in `others`} for equal names, or else for names equal but for case and underscores."""
    if list(classes) == list(others):  # COCO's list has several "N/A", each with rows of its own
        return {label: label for label in range(len(classes))}

    def loose(name: str) -> str:
        return name.casefold().replace("_", " ")

    exactly, loosely = ({key(name): label for label, name in enumerate(others)} for key in (str, loose))
    pairs = {label: exactly.get(name, loosely.get(loose(name))) for label, name in enumerate(classes)}
    return {label: other for label, other in pairs.items() if other is not None}


def _carry_rows(own: Tensor, given: Tensor, rows: ClassRows, pairs: Mapping[int, int]) -> Tensor:
    result = own.clone()
    result[: rows.before] = given[: rows.before]
    result[len(own) - rows.after :] = given[len(given) - rows.after :]
    for new, old in pairs.items():
        target, source = rows.before + new * rows.each, rows.before + old * rows.each
        result[target : target + rows.each] = given[source : source + rows.each]
    return result
