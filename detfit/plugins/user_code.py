"""Whether a user's hooks communicate between ranks, which has to be known before they run.

This follows the names in a hook's bytecode to the functions and objects that they may stand for, and runs nothing. It
errs towards "yes", which only keeps stock DDP's behaviour.
"""

import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import nn
from torchmetrics import Metric

from detfit.plugins.private_metrics import has_own_sync

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LIBRARIES = sys.stdlib_module_names | {
    "detfit", "lightning", "lightning_fabric", "lightning_utilities", "numpy", "pytorch_lightning", "torch",
    "torchmetrics",
}  # fmt: skip
_COLLECTIVE = re.compile(
    r"\w*(all_gather|all_reduce|all_to_all|barrier|broadcast_object|gather_all|gather_object|reduce_bool|sync_ddp)\w*"
)
_AMBIGUOUS = {"broadcast", "gather", "recv", "reduce", "reduce_scatter", "scatter", "send"}  # tensors have such too
_OWNERS = {"dist", "distributed", "strategy"}
_HIDDEN_COLLECTIVES = {"enable_graph", "log_dir", "save_checkpoint", "sync_dist_group"}
_AVERAGING = {"cat", "clear", "mean", "stack", "sum"}
_IMPLICIT_CALLS = ("__call__", "forward", "backward", "_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_ITEMS_FOLLOWED = 32  # of a list or dict, which may be a whole dataset


def why_shards_must_be_even(trainer: "Trainer", stage: str) -> str | None:
    """What the hooks of `stage` (validation or test) do that relies on every rank having as many samples."""
    start = _hooks(trainer, f"on_{stage}_start", f"on_{stage}_epoch_start")  # may make helper objects
    batch_hooks = _hooks(trainer, f"{stage}_step", f"on_{stage}_batch_start", f"on_{stage}_batch_end", *_TRANSFER_HOOKS)
    steps = _Reach(start + batch_hooks, calls=True)
    ends = _Reach(start + _hooks(trainer, f"on_{stage}_epoch_end", f"on_{stage}_end"), calls=False)
    in_steps = steps.collectives | (steps.names & _HIDDEN_COLLECTIVES)
    if steps.metrics:
        in_steps |= steps.names & {"compute", "sync"}
    if in_steps or ends.collectives:
        return f"the {stage} hooks call {min(in_steps or ends.collectives)}"
    if any(_communicates(metric) for metric in steps.metrics + ends.metrics):
        return "a metric synchronises in its own way"
    # A torchmetrics result is the same on all ranks. A mean of the ranks' own means is not that of uneven shards.
    if "sync_dist" in ends.names and ("compute" not in ends.names or ends.names & _AVERAGING):
        return f"a hook at the end of the {stage} averages the ranks' own results"
    return None


def communicates_in_training(module: nn.Module) -> bool:
    is_synced = any(isinstance(part, nn.SyncBatchNorm) for part in module.modules())
    return is_synced or bool(_Reach([module.training_step], calls=True).collectives)


def metrics_of(trainer: "Trainer") -> list[Metric]:
    """The torchmetrics objects that the module or a callback holds."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    holders = [trainer.lightning_module, *(value for callback in callbacks for value in vars(callback).values())]
    return _Reach(holders, calls=False).metrics


def _communicates(metric: Metric) -> bool:
    """Apart from the usual gather in `compute`. A wrapper such as `MinMaxMetric` computes its base on every call."""
    is_wrapper = metric.full_state_update and any(isinstance(part, Metric) for part in metric.children())
    kind = type(metric)
    return bool(is_wrapper or has_own_sync(metric) or _Reach([kind, kind.update, kind.compute], calls=True).collectives)


def _hooks(trainer: "Trainer", *names: str) -> list[Any]:
    owners = [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
    return [getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)]


class _Reach:
    """All that `roots` may lead to, outside torch, Lightning and Python itself.

    Any name in a function that is reached may be an attribute of any object that is reached. With `calls`, every such
    object may also be called.
    """

    def __init__(self, roots: Iterable[object], calls: bool) -> None:
        self.names: set[str] = set(_IMPLICIT_CALLS if calls else ())
        self.collectives: set[str] = set()
        self.metrics: list[Metric] = []
        self._namespaces: list[Mapping[str, object]] = []
        seen: dict[int, object] = {}  # holds each, so that no other object gets its id
        waiting = list(roots)
        while waiting:
            while waiting:
                if id(item := waiting.pop()) not in seen:
                    seen[id(item)] = item
                    waiting.extend(self._visit(item))
            named = (space[name] for space in self._namespaces for name in space.keys() & self.names)
            waiting = [item for item in named if id(item) not in seen]

    def _visit(self, item: Any) -> Iterable[object]:
        """What `item` leads to, whichever names are used. No `isinstance`, which would wake a lazy proxy."""
        kind = type(item)
        if kind is FunctionType:
            return self._visit_function(item)
        if kind is MethodType:
            return item.__func__, item.__self__
        if kind in (staticmethod, classmethod):
            return [item.__func__]
        if kind is property:
            return [item.fget]
        if kind is partial:
            return item.func, *item.args
        if kind in (list, tuple, dict, defaultdict, OrderedDict):
            return list(islice(item if kind in (list, tuple) else item.values(), _ITEMS_FOLLOWED))
        if issubclass(kind, Metric):
            self.metrics.append(item)
            return item.children()
        if issubclass(kind, type):
            self._namespaces += [vars(base) for base in item.__mro__ if not _is_library(base.__module__)]
        elif issubclass(kind, ModuleType):
            if not _is_library(item.__name__):
                self._namespaces.append(vars(item))
        elif issubclass(kind, nn.Module):
            self._namespaces.append(vars(item))
            return kind, *item.children()
        elif not _is_library(kind.__module__) or kind is SimpleNamespace:
            with suppress(AttributeError):  # past the class's own `__getattr__`, which may do anything
                self._namespaces.append(object.__getattribute__(item, "__dict__"))
            return [kind]
        return ()

    def _visit_function(self, function: FunctionType) -> Iterable[object]:
        home = function.__globals__.get("__name__", "")
        if home.startswith("torch.distributed"):  # imported by name, perhaps under another
            self.collectives |= _collectives({function.__name__, "distributed"})
        if _is_library(home):
            return [vars(function).get("__wrapped__")]  # a decorator around the user's function
        names = set(_names(function.__code__))
        self.names |= names
        self.collectives |= _collectives(names)
        spaces = function.__globals__, sys.modules  # the latter for an import within the function
        return [space[name] for space in spaces for name in names if name in space] + _closure(function)


def _collectives(names: set[str]) -> set[str]:
    found = {name for name in names if name.isidentifier() and _COLLECTIVE.fullmatch(name)}
    return found | (names & _AMBIGUOUS) if names & _OWNERS else found


def _names(code: CodeType) -> Iterator[str]:
    """Of globals, attributes and keyword arguments, and the strings that `getattr` may get."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        else:
            parts = constant if isinstance(constant, tuple) else [constant]
            yield from (part for part in parts if isinstance(part, str))


def _closure(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
