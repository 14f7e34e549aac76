"""The one place where detfit changes another library's objects, for a while, where that library offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Give a module, a class or an object other attributes. One that the library has renamed is an error."""
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name in attributes:
        getattr(owner, name)
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in own:
                setattr(owner, name, own[name])
            else:  # it was inherited
                delattr(owner, name)
