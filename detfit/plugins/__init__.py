"""`SafeDDP` and its companions, for any LightningModule.

`lightning` and `pytorch_lightning` are two copies of one library, and a user may have only one. So nothing here imports
either at run time: `detfit.lightning` and `detfit.pytorch_lightning` join these classes to their base classes.
"""

import pkgutil
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def from_lightning(part: object, name: str) -> Any:
    """`name`, such as `callbacks.Timer`, from the copy of Lightning that a trainer or strategy belongs to."""
    package = next(own for base in type(part).__mro__ for own in _PACKAGES if base.__module__.startswith(f"{own}."))
    module, _, attribute = name.rpartition(".")
    return pkgutil.resolve_name(f"{package}.{module}:{attribute}")
