"""Keeps a run's report.html current, from the files in its folder."""

import json

from detfit.evaluation.result import Evaluation
from detfit.report.findings import findings
from detfit.report.page import never_fatal, write_page
from detfit.storage import write_json
from detfit.training.job import Job, RunState
from detfit.training.records import SYSTEM, read_rows, sampled_metrics
from detfit.training.run_folder import FINDINGS

_CHARTED_STEPS = 3000  # a point of a curve is then the mean of about ten


def keep_findings(job: Job, evaluation: Evaluation, step: int) -> None:
    with never_fatal():
        write_json(job.run_dir / FINDINGS, findings(evaluation, job.dataset, "val") | {"step": step}, indent=None)


def write_report(job: Job, state: RunState, step: int) -> None:
    folder = job.run_dir
    status = f"Step {step} of {job.timeline.total_steps}; {state.epochs_closed} of {job.config.epochs} epochs done."
    with never_fatal():
        found = json.loads((folder / FINDINGS).read_bytes()) if (folder / FINDINGS).exists() else None
        rows = sampled_metrics(folder, _CHARTED_STEPS), read_rows(folder / SYSTEM)
        write_page(folder, status + " Stopped early." * state.stopped_early, found, job.dataset.problems.rows(), *rows)
