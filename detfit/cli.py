"""The command line. torch is imported only once there is work to do, so that --help and --cfg answer at once."""

import argparse
import gc
import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import NoReturn

import yaml

from detfit import __version__
from detfit.commands import COMMANDS, request_for
from detfit.config.compose import group_options
from detfit.config.overrides import GROUPS
from detfit.distributed.signals import stop_signals
from detfit.errors import DetfitError, StoppedError, UserError, first_line, is_outage, is_short_of_memory
from detfit.garbage import collector_paused
from detfit.messages import exit_now, outlive_the_reader, printable


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    words, parser = _without_cfg_choice(sys.argv[1:] if arguments is None else arguments), _parser()
    parser.description = _help(next((word for word in words if word in COMMANDS), None))
    options = parser.parse_intermixed_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names, under a locale that lacks their letters
    for number in stop_signals():
        signal.signal(number, _exit_at_once)
    try:
        _run(options)
    except DetfitError as error:
        _fail(error)
    except Exception as error:
        if is_short_of_memory(error):
            _fail(DetfitError(f"Memory ran out ({first_line(error)}). Free some, or raise this job's limit."))
        if is_outage(error):
            _fail(DetfitError(f"{error}. Mend that, and run the command again."))
        _fail(DetfitError(traceback.format_exc().rstrip()))  # as text, so that it shows no secret
    sys.exit(0)


def _fail(error: DetfitError) -> NoReturn:
    if error.args:
        print(printable(str(error) if isinstance(error, StoppedError) else f"error: {error}"), file=sys.stderr)
    exit_now(error.exit_code)


def _run(options: argparse.Namespace) -> None:
    command = COMMANDS[options.command]
    request_of = partial(request_for, command.name, config_dir=options.config_dir, multirun=options.multirun)
    if options.multirun and (command.name != "train" or options.cfg):
        raise UserError("--multirun goes with train only, and without --cfg.")
    if options.only and command.name != "doctor":
        raise UserError("--only goes with doctor only.")
    if options.multirun:
        _import_job("detfit.jobs.sweep", has_ranks=True).run(options.overrides, request_of)
        return
    request = request_of(options.overrides)
    if options.cfg:
        print(yaml.safe_dump(request.plain(), sort_keys=False, allow_unicode=True), end="")
        return
    _import_job(command.job, command.has_ranks)
    if options.only:
        command.run(request, only=options.only.split(","))
    else:
        command.run(request)


def _import_job(name: str, has_ranks: bool) -> ModuleType:
    with collector_paused():
        module = importlib.import_module(name)
        gc.freeze()  # modules last as long as this process
    if has_ranks:
        outlive_the_reader()
        importlib.import_module("detfit.distributed.launch").allow_fork()
    return module


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="detfit",
        usage="detfit COMMAND [key=value ...] [options]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", default=[], help=argparse.SUPPRESS)
    parser.add_argument("--help", "-h", action="help", help="show this, or with a command that command's keys")
    parser.add_argument("--cfg", "-c", action="store_true", help="print every setting and exit")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="your own config groups and Python modules")
    parser.add_argument("--multirun", "-m", action="store_true", help="train once for each combination: seed=0,1")
    parser.add_argument("--only", metavar="CHECK,...", help="run only these of doctor's checks")
    parser.add_argument("--version", action="version", version=f"detfit {__version__}")
    return parser


def _help(name: str | None) -> str:
    """Of one command, or of them all."""
    if name is not None:
        return f"{name}: {COMMANDS[name].summary}\n\n{COMMANDS[name].help()}"
    lines = ["Fine-tune detection and instance-segmentation models, with the same result on any number of GPUs."]
    lines += ["", "commands:", *(f"  {command.name:<9}{command.summary}" for command in COMMANDS.values())]
    lines += ["", "config groups:"]
    for group in GROUPS:
        key = "+experiment" if group == "experiment" else group
        lines.append(f"  {key}={'|'.join(group_options(group))}")
    return "\n".join(lines)


def _without_cfg_choice(arguments: Sequence[str]) -> list[str]:
    """Hydra's habit is `--cfg job`. There is only the job's config here, so the word is optional."""
    words = ["--cfg" if word == "--cfg=job" else word for word in arguments]
    pairs = pairwise(["", *words])
    return [word for before, word in pairs if word != "job" or before not in ("--cfg", "-c")]


def _exit_at_once(number: int, _: object) -> NoReturn:
    """Outside a run there is nothing to save, and every file is written atomically."""
    os._exit(StoppedError("", number).exit_code)
