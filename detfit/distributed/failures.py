"""A job's first failure is kept in its store, so that one rank reports it and the others only end."""

import json
import os
import socket
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn

import psutil
import torch
import torch.distributed as dist

from detfit.distributed.threads import in_thread
from detfit.distributed.watchdog import Hang
from detfit.errors import BrokenJobError, DetfitError, StoppedError, UserError, first_line, is_short_of_memory

Claim = Literal["first", "later", "store gone", "store silent"]

_FAILURE_KEY = "failure"
_KINDS: dict[str, type[DetfitError]] = {kind.__name__: kind for kind in (UserError, StoppedError, BrokenJobError)}
_FRAMES_SHOWN = 15  # the outer ones are all Lightning's


def as_failure(error: BaseException, rank: int, phase: str) -> DetfitError:
    if isinstance(error, DetfitError):
        return error
    if is_short_of_memory(error):
        return DetfitError(
            f"Rank {rank} ran out of memory (phase: {phase}): {first_line(error).rstrip('.')}. Free some, or lower "
            "data.workers or micro_batch_size."
        )
    message = f"Rank {rank} failed:\n{''.join(traceback.format_exception(error, limit=-_FRAMES_SHOWN)).rstrip()}"
    if isinstance(error, torch.AcceleratorError):
        return BrokenJobError(message, f"the device of rank {rank} failed", [rank])
    if isinstance(error, dist.DistError):  # NCCL's is raised in a rank that is left, so this rank is not to blame
        return BrokenJobError(message, "the ranks lost their connection")
    return DetfitError(message)


def claim_failure(store: dist.Store, failure: DetfitError) -> Claim:
    """Record the job's failure unless one is there: later ones are only its consequences."""
    kind = next((name for name, kind in _KINDS.items() if isinstance(failure, kind)), None)
    text = json.dumps([os.getpid(), kind, str(failure), vars(failure)])
    try:
        recorded = in_thread(partial(store.compare_set, _FAILURE_KEY, "", text)).result(timeout=2)
    except dist.DistError:
        return "store gone"
    except TimeoutError:
        return "store silent"
    return "first" if recorded.decode() == text else "later"


def recorded_failure(store: dist.Store) -> DetfitError | None:
    if not store.check([_FAILURE_KEY]):
        return None
    _, kind, message, details = json.loads(store.get(_FAILURE_KEY))
    failure = _KINDS.get(kind, DetfitError)(message)
    vars(failure).update(details)
    return failure


def end_hung_job(store: dist.Store, hang: Hang) -> NoReturn:
    """For a watchdog's thread in a rank, whose main thread may never return."""
    if claim_failure(store, DetfitError(hang.message)) == "later":
        time.sleep(0.5)  # launchers end every rank once one exits, and the first has yet to report
    else:
        print(f"error: {hang.message}", file=sys.stderr, flush=True)
    # A stopped rank ignores the launcher's SIGTERM, and would hold the job open.
    for beat in (beat for beat in hang.culprits if beat.host == socket.gethostname()):
        with suppress(psutil.Error):
            process = psutil.Process(beat.pid)
            if abs(process.create_time() - beat.created) < 1 and process.status() == psutil.STATUS_STOPPED:
                process.kill()
    os._exit(1)
