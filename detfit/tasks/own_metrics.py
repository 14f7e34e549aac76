"""Users' own metrics, over the predictions and the truth of a whole split."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torchmetrics
from torch import Tensor

from detfit.config.fields import Target
from detfit.config.targets import instantiate_callable, trying
from detfit.errors import UserError


class MetricInputs(NamedTuple):
    """The predictions and the truth, each with an entry for every image."""

    predictions: Sequence[Any]
    truth: Sequence[Any]
    form: str  # of an entry, for messages
    as_batch: Callable[[Any], Any]  # an entry as torchmetrics takes it


def own_metrics(
    configs: Mapping[str, Target | None], classes: Sequence[str], inputs: Callable[[], MetricInputs]
) -> dict[str, float]:
    """By the metric's name, or `name/key` for one that returns a dict. Each gets `inputs` of its own."""
    values: dict[str, float] = {}
    for name, config in ((name, config) for name, config in configs.items() if config):
        given = inputs()
        expected = (
            "A metric is a function of (predictions, truth) that returns a number or a dict of numbers. Both are "
            f"lists with {given.form}."
        )
        with trying(part := f"val.metrics.{name} ({config.target})", expected):
            result = _computed(instantiate_callable(config, classes=list(classes), num_classes=len(classes)), given)
        results = {f"{name}/{key}": v for key, v in result.items()} if isinstance(result, Mapping) else {name: result}
        if not (numbers := {key: float(value) for key, value in results.items() if _is_number(value)}):
            raise UserError(f"{part} gave {result!r:.200}. {expected}")
        values |= numbers
    return values


def _computed(metric: Any, given: MetricInputs) -> Any:
    if not isinstance(metric, torchmetrics.Metric):
        return metric(given.predictions, given.truth)
    metric.distributed_available_fn = lambda: False  # rank 0 has it all, and would wait for the others for ever
    for found, true in zip(given.predictions, given.truth, strict=True):
        metric.update(given.as_batch(found), given.as_batch(true))
    return metric.compute()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (isinstance(value, Tensor | np.ndarray) and not value.shape)
