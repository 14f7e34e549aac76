"""`detfit doctor`: prove the guarantees on this machine's devices."""

import shutil
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from detfit.config.compose import Request
from detfit.distributed.topology import find_topology
from detfit.doctor.checks import CHECKS, Finding
from detfit.doctor.supervisor import Supervisor
from detfit.doctor.trials import NotApplicableError, TrialError, Trials
from detfit.errors import DetfitError, UserError
from detfit.jobs import train
from detfit.messages import listing, printable
from detfit.runs.outputs import new_file, output_folder, require_new_file
from detfit.storage import make_folder

_KEYS = ("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "guards.hang_seconds", "run_dir", "output")
_HANG_SECONDS = 60  # in place of a real run's ten minutes
_REPORT, _TRIALS = "doctor.json", "trials"


def run(request: Request, report: str | None, only: Sequence[str]) -> None:
    config = request.config
    if ignored := [key for key in request.typed_keys if key not in _KEYS]:
        raise UserError(f"doctor brings its own models and data. Remove {listing(ignored)}; it takes {listing(_KEYS)}.")
    if unknown := [name for name in only if name not in CHECKS]:
        raise UserError(f"There is no check called {listing(map(repr, unknown))}. Choose from {', '.join(CHECKS)}.")
    hang_seconds = config.guards.hang_seconds if "guards.hang_seconds" in request.typed_keys else _HANG_SECONDS
    topology = find_topology(config.trainer)
    supervisor = Supervisor(topology, max(hang_seconds, _HANG_SECONDS))
    if supervisor.rank:
        if code := supervisor.follow():
            time.sleep(1)  # torchrun ends every rank once one exits, and rank 0 has yet to report
            raise SystemExit(code)
        return

    with supervisor.leading(), output_folder(config.run_dir, "doctor", (_REPORT, _TRIALS)) as folder:
        output = Path(report or folder / _REPORT)
        require_new_file(output)
        make_folder(output.parent, "output")
        make_folder(folder / _TRIALS, "run_dir")
        trials = Trials(supervisor, train.run, topology, folder / _TRIALS, hang_seconds)
        rows = {name: _row(name, trials) for name in CHECKS if name in only or not only}
        failed = [name for name, row in rows.items() if row["status"] == "failed"]
        with new_file(output) as file:  # msgspec writes null for a value that is not finite
            file.write(msgspec.json.format(msgspec.json.encode({"failed": failed, "checks": rows})) + b"\n")
        remedies = "".join(f"\n{name}: {rows[name]['remedy']}\n" for name in failed)
        print(printable(f"{remedies}\nReport: {output}"), flush=True)
        if failed:
            raise DetfitError(f"{len(failed)} of {len(rows)} checks failed: {', '.join(failed)}.")
        shutil.rmtree(trials.folder)


def _row(name: str, trials: Trials) -> dict[str, Any]:
    """Run a check, whatever becomes of it, and print its line."""
    start = time.monotonic()
    try:
        finding = CHECKS[name](trials)
    except NotApplicableError as reason:
        finding = Finding("skipped", str(reason))
    except TrialError as error:
        finding = Finding("failed", "a trial ended with an error", remedy=f"{error}\nMend that, and run --only {name}.")
    except Exception:
        finding = Finding("failed", "the check crashed", remedy=f"{traceback.format_exc()}Report this with {_REPORT}.")
    seconds = time.monotonic() - start
    print(printable(f"{name:<14} {finding.status:<8} {seconds:3.0f} s  {finding.summary}"), flush=True)
    return asdict(finding) | {"seconds": round(seconds, 1)}
