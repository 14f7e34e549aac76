"""An exponential moving average of the trainable weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        """`model` is on its device and frozen by now."""
        self._decay = decay
        # A tied weight has several names, and a state dict needs them all.
        self._names = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
        self._averages = {parameter: parameter.detach().clone() for parameter in self._names.values()}

    @torch.no_grad()
    def update(self, updates_before: int) -> None:
        """The decay starts low, so that a short run's average forgets its random beginning."""
        decay = min(self._decay, (1 + updates_before) / (10 + updates_before))
        torch._foreach_lerp_(list(self._averages.values()), list(self._averages), 1 - decay)

    def swap(self) -> None:
        """Exchange the model's weights with their averages, in place, so that DDP and the optimiser do not notice."""
        with torch.no_grad():
            for parameter, average in self._averages.items():
                raw = parameter.clone()
                parameter.copy_(average)
                average.copy_(raw)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: self._averages[parameter] for name, parameter in self._names.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, average in self.state_dict().items():
            average.copy_(state[name])
