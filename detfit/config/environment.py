"""Settings that come from environment variables. They are stored as `${oc.env:NAME}`, and read again on a resume."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detfit.config.checking import check
from detfit.config.fields import Kind
from detfit.config.schema import Config
from detfit.config.secrets import VARIABLE, is_argument, leaves, map_leaves, variable_for
from detfit.errors import UserError
from detfit.redaction import conceal
from detfit.storage import cache_folder

_MARK = re.compile(r"@env/(\w+)@")  # plain text to OmegaConf and to any resolver
_DECODED = re.compile(rf"\$\{{oc\.decode:{VARIABLE.pattern}\}}")
_OUTPUT_KEYS = ("run_dir", "resume", "output")  # messages have to say where the results are
_READ_AT_THE_START_ONLY = ("init_from", "model.weights", "backbone.weights")
_SERVER_KEYS = ("logger.tracking_uri", "save.mirror")


def find_interpolations(composed: DictConfig, values: dict[str, Any]) -> dict[str, str]:
    """By key, each value that the environment has a part in, with `${oc.env:NAME}` for that part.

    `values` is `composed`, resolved. It is resolved once more with a mark for each variable, so a variable is also
    found behind a reference to another key.
    """
    raw: Any = OmegaConf.to_container(composed, resolve=False)
    written = {key: text for key, text in leaves(raw).items() if isinstance(text, str) and "${" in text}
    if not any("oc.env" in text for text in written.values()):
        return {}
    read: list[str] = []

    def mark(name: str, default: Any = None) -> str | None:
        if name not in os.environ:  # the default is no secret, and is stored
            return None if default is None else str(default)
        read.append(name)
        return f"@env/{name}@"

    OmegaConf.register_new_resolver("detfit.env_mark", mark, replace=True)
    marked, resolved = OmegaConf.create(map_leaves(raw, _with_marks)), leaves(values, whole=written)
    found: dict[str, str] = {}
    for key in written:
        read.clear()
        result = None
        with suppress(OmegaConfBaseException):  # from a resolver that needs the real value
            result = _resolved(marked, key)
        if read:
            found |= _interpolations(key, resolved[key], result)
    return found


def with_interpolations(values: dict[str, Any], interpolations: dict[str, str]) -> Config:
    """The checked config. It remembers the interpolations that are to be stored in place of their values."""
    try:
        config = check(values)
    except UserError as error:
        _conceal_variables(interpolations)
        raise UserError(str(error)) from None
    kept = {key: text for key, text in interpolations.items() if _stays_unresolved(config, values, key, text)}
    _conceal_variables(kept)
    return config.storing(kept)


def stored_interpolations(values: dict[str, Any]) -> dict[str, str]:
    return {key: text for key, text in leaves(values).items() if isinstance(text, str) and VARIABLE.search(text)}


def resolve_again(values: dict[str, Any], interpolations: dict[str, str], trusted: bool) -> dict[str, Any]:
    """Fill in a checkpoint's interpolations. No other resolver runs, since the checkpoint may be someone else's."""

    def resolve(key: str, value: Any) -> Any:
        if key not in interpolations or (key in _READ_AT_THE_START_ONLY and not is_argument(values, key)):
            return value
        if not trusted and _could_leak(values, key, value):
            raise UserError(
                f"The checkpoint sets {key}={value}, which would send that variable to a server. Type that setting "
                "again or, if you trust whoever made the checkpoint, add trust_code=true."
            )
        for name in VARIABLE.findall(value):
            if name not in os.environ:
                raise UserError(f"{key} was not stored. Set the environment variable {name}, or type {key} again.")
        return _filled_in(value)

    return map_leaves(values, resolve)


def note_as_own(config: Config) -> None:
    """Remember that this user has chosen these interpolations, so that a resume needs no `trust_code` for them."""
    for key, text in config.interpolations.items():
        with suppress(OSError):
            _note(key, text).parent.mkdir(parents=True, exist_ok=True)
            _note(key, text).touch()


def as_source(key: str, value: Any, trusted: bool) -> Any:
    """A stored value for OmegaConf to read. It fills in environment variables, and takes any other `${` as text."""
    if not isinstance(value, str):
        return value
    if VARIABLE.search(value) and not (trusted or _note(key, value).exists()):
        raise UserError(
            f"The recipe sets {key}={value}, which reads your environment. Type that setting again or, if you trust "
            "whoever made the run, add trust_code=true."
        )
    return value if _DECODED.fullmatch(value) else re.sub(r"(\\*)\$\{(?!oc\.env:\w+\})", r"\1\1\\${", value)


def _with_marks(key: str, value: Any) -> Any:
    return re.sub(r"\$\{\s*oc\.env\s*:", "${detfit.env_mark:", value) if isinstance(value, str) else value


def _interpolations(key: str, value: Any, marked: Any) -> dict[str, str]:
    if value == marked:
        return {}
    if isinstance(marked, str) and _MARK.search(marked):
        text = _MARK.sub(r"${oc.env:\1}", marked)
        decoded = [f"${{oc.decode:{text}}}"] if VARIABLE.fullmatch(text) else []
        for candidate in (text, *decoded):
            with suppress(OmegaConfBaseException):
                if _filled_in(candidate) == value:
                    return {key: candidate}
    if isinstance(value, dict | list) and type(value) is type(marked):
        found: dict[str, str] = {}
        marked_leaves = leaves({key: marked})
        for inner, item in leaves({key: value}).items():
            found |= _interpolations(inner, item, marked_leaves.get(inner))
        return found
    return {key: variable_for(key, value)}  # the user's own resolver has made something else of the variable


def _resolved(config: DictConfig, key: str) -> Any:
    value = OmegaConf.select(config, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _filled_in(text: str) -> Any:
    if _DECODED.fullmatch(text):
        return _resolved(OmegaConf.create({"value": text}), "value")
    return VARIABLE.sub(lambda variable: os.environ[variable[1]], text)


def _stays_unresolved(config: Config, values: dict[str, Any], key: str, text: str) -> bool:
    """The recipe is stored by value, since a resume may not change it. So is whatever is not free text."""
    value = leaves(values, whole=[key]).get(key)
    if config.kind_of(key) is Kind.RECIPE:
        return is_argument(values, key) and not isinstance(value, int | float)
    try:
        check(map_leaves(values, lambda other, item: text if other == key else item, whole=[key]))
    except UserError:
        return False
    return True


def _conceal_variables(interpolations: dict[str, str]) -> None:
    for key, text in interpolations.items():
        if key not in _OUTPUT_KEYS:
            for name in VARIABLE.findall(text):
                conceal(os.getenv(name, ""), f"${{{name}}}")


def _could_leak(values: dict[str, Any], key: str, text: str) -> bool:
    """The built-in loggers and the mirror need no `trust_code`, and talk to a server that the checkpoint chooses."""
    if is_argument(values, key) or not key.startswith(("logger.", "save.")):
        return False
    server_is_a_variable = key in _SERVER_KEYS and re.match(rf"{VARIABLE.pattern}(/|$)", text)
    return not (server_is_a_variable or _note(key, text).exists())


def _note(key: str, text: str) -> Path:
    return cache_folder() / "interpolations" / hashlib.sha256(f"{key}={text}".encode()).hexdigest()[:32]
