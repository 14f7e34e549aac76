"""The private behaviour of Lightning that both the trainer and `SafeDDP` change. tests/lightning/ holds it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from detfit.patching import replaced

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@contextmanager
def instead_of_signal_handlers(trainer: "Trainer", register: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Switch off Lightning's SIGTERM handling, and call `register` where it would begin.

    Its handler broadcasts from wherever the signal lands, which deadlocks against the collective in progress. Since
    2.5.2 it also polls for the signal with one more broadcast and host read before every step.
    """
    with replaced(trainer._signal_connector, register_signal_handlers=register), ExitStack() as since_2_5_2:
        if hasattr(loop := trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"):
            since_2_5_2.enter_context(replaced(loop, _broadcast_sigterm_tensor=lambda: None))
        yield


def on_current_stream() -> AbstractContextManager[Any]:
    """Lightning builds DDP on a side stream, and the nodes that accumulate gradients stay there.

    Each backward pass then has the streams wait for each other at every parameter, and torch warns of it.
    """
    return replaced(torch.cuda, stream=nullcontext)
