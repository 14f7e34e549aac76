"""Keeping DDP's all-reduce whole and true, whichever parameters a step uses, freezes or unfreezes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle, unserializable_hook

from detfit.distributed import collectives
from detfit.distributed.gradients import touch
from detfit.messages import listing


def managed_parameters(ddp: DistributedDataParallel) -> dict[str, nn.Parameter]:
    return {name: own for name, own in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}


class ParameterUse:
    """Follows which of a module's parameters DDP has wrapped, and which each backward pass reaches.

    Parameters are known by their position here, because hashing a tensor is slow.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        named = managed_parameters(ddp)
        self._ddp = ddp
        self._names, self._parameters = list(named), list(named.values())
        self._wrapped: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        self._reached: dict[int, bool] = {}  # by the current backward pass; True if with a gradient
        self._used_in_step: set[int] | None = None
        self._named_unused: set[int] = set()
        self._named_frozen: set[int] = set()
        self._counting: Callable[[], object] = list

    def on_wrap(self, ddp: DistributedDataParallel) -> None:
        self.close()
        self._ddp, self._wrapped = ddp, self._trainable()
        hooks = {n: unserializable_hook(partial(self._reach, n)) for n in self._wrapped}
        self._hooks = [self._parameters[n].register_hook(hook) for n, hook in hooks.items()]

    @property
    def _is_left_to_ddp(self) -> bool:
        """With these options DDP deals with unused parameters itself, and must not see a second backward pass."""
        return self._ddp.find_unused_parameters or self._ddp.static_graph

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def needs_new_wrap(self) -> bool:
        """DDP never reduces what was frozen at the wrap. What is frozen again and again just stays wrapped."""
        trainable = self._trainable()
        frozen = set(range(len(self._parameters))) - trainable - self._named_frozen
        if self._is_left_to_ddp:  # then ranks may freeze different layers
            frozen = set()
        if frozen:
            rank_zero_info(f"SafeDDP: these parameters are frozen: {self._listing(frozen)}.")
            self._named_frozen |= frozen
        if unfrozen := trainable - self._wrapped:
            rank_zero_info(f"SafeDDP: these parameters are trained from now on: {self._listing(unfrozen)}.")
        return bool(trainable and (unfrozen or frozen & self._wrapped))

    @contextmanager
    def backward_pass(self, synchronised: bool) -> Iterator[None]:
        """After a synchronised pass, gradients are equal on all ranks, and None where one device would have none."""
        self._reached = {}
        had_gradient = [parameter.grad is not None for parameter in self._parameters] if synchronised else []
        yield
        used = {n for n, with_gradient in self._reached.items() if with_gradient}
        late = sorted(self._trainable() - self._wrapped)  # unfrozen within this step
        used.update(n for n in late if self._parameters[n].grad is not None)
        watched = [] if self._is_left_to_ddp else sorted(self._wrapped)
        if watched:
            self._used_in_step = used.union(self._used_in_step or ())
        if not synchronised or not (watched or late):
            return
        # In a pass of their own: reentrant checkpointing hides from the graph what it is going to reach.
        if missed := [self._parameters[n] for n in watched if n not in self._reached]:
            touch(missed).backward()
        for parameter in (self._parameters[n] for n in late):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            collectives.sum_in_place(parameter.grad.div_(collectives.ranks()))
        reduced = watched + late
        has_gradient = [n in used or had_gradient[n] for n in reduced]
        self._counting()
        self._counting = count = collectives.start_counting(has_gradient)
        if not all(has_gradient):  # else this rank knows the answer, and need not wait for it
            for n, ranks in zip(reduced, count(), strict=True):
                if not ranks:  # zeros would still move it, by weight decay and momentum
                    self._parameters[n].grad = None

    def take_newly_unused(self) -> set[int]:
        """Those that this rank's last step left out, and that have not been named yet."""
        used, self._used_in_step = self._used_in_step, None
        unused = set() if used is None else self._wrapped - used - self._named_unused
        return {n for n in unused if self._parameters[n].requires_grad}

    def name_unused(self, unused: set[int]) -> None:
        if not unused:
            return
        self._named_unused |= unused
        rank_zero_warn(
            f"SafeDDP: a batch did not use these parameters: {self._listing(unused)}. That is fine. If no batch does, "
            "freezing or removing them saves their all-reduce."
        )

    def _reach(self, position: int, gradient: Tensor | None) -> None:
        self._reached[position] = gradient is not None

    def _trainable(self) -> set[int]:
        return {n for n, parameter in enumerate(self._parameters) if parameter.requires_grad}

    def _listing(self, positions: set[int]) -> str:
        return listing((self._names[n] for n in sorted(positions)), 20)
