"""`compile=true`: `torch.compile` for a detector's layers. Parameters and their names stay as they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic
from torch._dynamo.exc import TorchDynamoException

from detfit.errors import UserError, first_line
from detfit.models.detector import Detector

_MOST_GRAPHS = 128  # torch gives up after 8, counted over all layers that share their code


def compile_layers(model: Detector, few_sizes: bool, exact: bool) -> None:
    """With `few_sizes` each size gets a graph of its own. Otherwise one slower graph serves all but the first.

    Such a graph is tuned for the size that a rank happens to meet first, so `exact` has none.
    """
    fixed, varying = model.layers_to_compile()
    if not fixed and not varying:
        raise UserError("compile=true, but this model has no backbone. Give it a `layers_to_compile` method.")
    torch.compiler.config.recompile_limit = _MOST_GRAPHS
    for layer in fixed:
        layer.forward = torch.compile(layer.forward, dynamic=False if few_sizes or exact else None)
    for layer in () if exact else varying:
        layer.forward = partial(_with_any_rows, torch.compile(layer.forward, dynamic=False))


@contextmanager
def compilation(wanted: bool) -> Iterator[None]:
    """Compiled layers run as plain ones in here, unless compilation is `wanted`."""
    try:
        with torch.compiler.set_stance("default" if wanted else "force_eager"):
            yield
    except TorchDynamoException as error:
        raise UserError(
            f"compile=true failed: {first_line(getattr(error, 'inner_exception', error))}. It needs a C++ compiler, "
            "and a model that torch.compile can trace. Install the one, or set compile=false."
        ) from error


def _with_any_rows(forward: Callable[[Tensor], Any], rows: Tensor) -> Any:
    maybe_mark_dynamic(rows, 0)
    return forward(rows)
