"""A job's first failure is kept in its store, so that one rank reports it and the others only end."""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import psutil
import torch.distributed as dist

from detfit.distributed.watchdog import Hang
from detfit.errors import DetfitError, StoppedError, UserError

_FAILURE_KEY = "failure"


def claim_failure(store: dist.Store, failure: DetfitError) -> bool | None:
    """Record the job's failure unless one is there: later ones are only its consequences.

    Returns whether this one was first, or None if the store does not answer.
    """
    text, answers = json.dumps([os.getpid(), failure.exit_code, str(failure)]), []

    def claim() -> None:
        with suppress(dist.DistError):
            answers.append(store.compare_set(_FAILURE_KEY, "", text).decode() == text)

    thread = threading.Thread(target=claim, daemon=True)
    thread.start()
    thread.join(timeout=2)
    return answers[0] if answers else None


def recorded_failure(store: dist.Store) -> DetfitError | None:
    if not store.check([_FAILURE_KEY]):
        return None
    _, exit_code, message = json.loads(store.get(_FAILURE_KEY))
    failure = {1: DetfitError, 2: UserError}.get(exit_code, StoppedError)(message)
    failure.exit_code = exit_code
    return failure


def end_hung_job(store: dist.Store, hang: Hang) -> NoReturn:
    """For a watchdog's thread in a rank, whose main thread may never return."""
    if claim_failure(store, DetfitError(hang.message)) is False:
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
