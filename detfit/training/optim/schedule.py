"""The learning rate as a function of the step. There is no scheduler state to restore."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from numbers import Real

from detfit.config.fields import Target
from detfit.config.schema import Optim
from detfit.config.targets import instantiate_callable, trying
from detfit.errors import UserError
from detfit.messages import logger

Schedule = Callable[[int, int], float]
"""From the step, counted from 0, and the run's steps to a factor on `optim.lr`."""

_EXPECTED = (
    "A schedule is a function of (step) or (step, total_steps) that returns a factor on optim.lr, as for LambdaLR."
)


def build_schedule(config: Optim) -> Schedule:
    if not isinstance(config.schedule, Target):
        return partial(lr_factor, config)
    own = instantiate_callable(config.schedule)
    needed = sum(parameter.default is parameter.empty for parameter in inspect.signature(own).parameters.values())
    return own if needed > 1 else lambda step, _: own(step)


def try_schedule(config: Optim, total_steps: int) -> None:
    if not isinstance(config.schedule, Target):
        return
    part, steps = f"optim.schedule ({config.schedule.target})", [0, total_steps // 2, total_steps]
    if "lr_scheduler" in config.schedule.target:
        raise UserError(f"{part} is a scheduler object, whose state a resume would need. {_EXPECTED}")
    with trying(part, _EXPECTED):
        schedule = build_schedule(config)
        factors, again = ([schedule(step, total_steps) for step in order] for order in (steps, steps[::-1]))
    if not all(isinstance(factor, Real) and 0 <= float(factor) < math.inf for factor in factors):
        raise UserError(f"{part} gave {factors} for the steps {steps}. {_EXPECTED}")
    if factors != again[::-1]:
        logger.warning(f"{part} keeps state or draws at random, so a resume will not go on as if never stopped.")


def lr_factor(config: Optim, step: int, total_steps: int) -> float:
    """The built-in schedules: a linear warm-up, and then the decay."""
    warmup = min(config.warmup_steps, total_steps // 10)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if config.schedule == "constant":
        return 1.0
    if config.schedule == "step":
        return 0.1 ** sum(step >= share * total_steps for share in config.milestones)
    done, length = step - warmup, max(1, total_steps - warmup)
    left = 1 - done / length if config.schedule == "linear" else (1 + math.cos(math.pi * done / length)) / 2
    return config.final_lr_scale + (1 - config.final_lr_scale) * left
