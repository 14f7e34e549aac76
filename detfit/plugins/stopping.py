"""Stopping a fit on a signal, at a point where all ranks can save it."""

import signal
from contextlib import ExitStack
from typing import TYPE_CHECKING, NoReturn, Self

from lightning_utilities.core.rank_zero import rank_zero_info

from detfit.distributed import collectives, signals
from detfit.distributed.private import instead_of_signal_handlers
from detfit.errors import StoppedError
from detfit.plugins import from_lightning, private
from detfit.plugins.saving import save_last

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class StopSignals(ExitStack):
    """While this is entered, a signal only sets `received`."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__()
        self._trainer, self.received, self._has_own_handler = trainer, 0, False
        self._environment = getattr(trainer.strategy, "cluster_environment", None)
        requeues = getattr(self._environment, "auto_requeue", False)
        self._requeue_signal = getattr(self._environment, "requeue_signal", None) if requeues else None

    def __enter__(self) -> Self:
        self.enter_context(instead_of_signal_handlers(self._trainer, self._listen))
        return self

    def _listen(self) -> None:
        """As in Lightning, the user's handler runs beside ours for SIGTERM, and alone for any other signal."""
        private.set_received_sigterm(self._trainer, False)
        self._has_own_handler = _is_handled(signal.SIGTERM)
        others = {number for number in (signal.SIGUSR1, self._requeue_signal) if number and not _is_handled(number)}
        self.enter_context(signals.noted([signal.SIGTERM, *others - {signal.SIGTERM}], self._note))

    def _note(self, number: int) -> None:
        self.received = self.received or number

    def stop(self, numbers: set[int]) -> NoReturn:
        """Save and exit. All ranks call this, with the signals that any has received."""
        trainer = self._trainer
        number = self._requeue_signal if self._requeue_signal in numbers else min(numbers)
        private.set_received_sigterm(trainer, signal.SIGTERM in numbers)
        rank_zero_info(f"SafeDDP: stopped by {signal.Signals(number).name}. {save_last(trainer)}")
        if number == self._requeue_signal:
            private.requeue(trainer, number)
        collectives.barrier()
        stopped = from_lightning(trainer, "utilities.exceptions.SIGTERMException")  # a SystemExit
        # Lightning's launcher kills rank 0, the user's own process, as soon as another rank exits with an error.
        launcher = from_lightning(trainer, "plugins.environments.LightningEnvironment")
        is_child = isinstance(self._environment, launcher) and trainer.local_rank > 0
        raise stopped() if is_child or self._has_own_handler else stopped(StoppedError.exit_code)


def _is_handled(number: int) -> bool:
    return signal.getsignal(number) not in (None, signal.SIG_DFL)
