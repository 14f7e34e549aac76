"""Putting the page together. Jinja escapes everything, so class and file names stay text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2

from detfit.errors import first_line
from detfit.evaluation.errors import NOTHING
from detfit.messages import logger, printable
from detfit.report.charts import Chart, line_chart
from detfit.storage import atomic_write

Rows = Sequence[dict[str, Any]]

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("detfit.report", "."),
    autoescape=True,
    trim_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)

_MOST_CURVES = 6
_INCIDENTS = ("skipped", "unreadable", "growth", "restart", "out_of_memory")
_ACTIVITIES = {
    "loading": ("loading", "waiting for a disk"),
    "compute": ("training_step", "training step", "forward pass", "backward pass", "optimizer step"),
    "waiting for other ranks": ("waiting for other ranks",),
    "validation": ("loading for validation", "validation", "scoring the validation"),
    "saving": ("saving",),
}


@contextmanager
def never_fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning(f"report.html could not be drawn ({first_line(error)}). Nothing else is affected.")


def write_page(
    folder: Path,
    status: str,
    findings: dict[str, Any] | None,
    problems: Rows,
    metrics: Rows = (),
    system: Rows = (),
    label_issues: Rows = (),
) -> None:
    page = TEMPLATES.get_template("page.html").render(
        name=folder.name,
        status=status,
        curves=[chart for chart in _run_charts(metrics, system) if chart],
        starts=[row for row in system if row["event"] == "start"],
        incidents=[row for row in system if row["event"] in _INCIDENTS],
        seconds=_seconds(system),
        findings=findings,
        precision_recall=[chart for chart in _precision_recall(findings) if chart] if findings else [],
        confusion=_confusion(findings) if findings else None,
        problems=problems,
        label_issues=label_issues,
    )
    with atomic_write(folder / "report.html") as file:
        file.write(page.encode())


def _run_charts(metrics: Rows, system: Rows) -> list[Chart | None]:
    resumes = {row["step"] for row in system if row["event"] == "start" and row["step"]}
    last_step = metrics[-1]["step"] if metrics else 0

    def chart(title: str, rows: Rows, keys: Sequence[str], y_max: float = 0) -> Chart | None:
        series = {key.rpartition("/")[2]: sorted((row["step"], row[key]) for row in rows if key in row) for key in keys}
        return line_chart(title, "step", series, resumes, last_step, y_max)

    losses = list(dict.fromkeys(key for row in metrics[:100] for key in row if key.startswith("train/loss")))
    return [
        chart("Loss", metrics, losses),
        chart("Validation AP", metrics, ["val/bbox_ap", "val/segm_ap", "val/bbox_ap50", "val/segm_ap50"], y_max=1),
        chart("Learning rate", metrics, ["train/lr"]),
        chart("Memory (MB)", system, ["host_mb", "ranks_mb", "workers_mb", "gpu_peak_mb"]),
    ]


def _seconds(system: Rows) -> dict[str, float]:
    """Rank 0's time, over all starts. Each start counts from zero, so its last reading is its total."""
    readings: list[dict[str, float]] = []
    for row in system:
        if row["event"] == "start":
            readings.append({})
        elif row["event"] == "time" and readings:
            readings[-1] = row["seconds"]
    seconds = {name: sum(r.get(phase, 0) for r in readings for phase in phases) for name, phases in _ACTIVITIES.items()}
    return seconds if any(seconds.values()) else {}


def _precision_recall(findings: dict[str, Any]) -> Iterator[Chart | None]:
    for kind, scores in findings["scores"].items():
        curves = scores["precision_at_iou50"]
        # A class that is never found has a flat line, which the table of AP already tells.
        shown = dict(sorted(curves.items(), key=lambda item: (not any(item[1]), sum(item[1])))[:_MOST_CURVES])
        mean = [sum(values) / len(curves) for values in zip(*curves.values(), strict=True)]
        series = ({"(all classes)": mean} if len(curves) > 1 else {}) | shown
        title = f"{'Mask' if kind == 'segm' else 'Box'} precision at IoU 0.5"
        if len(curves) > _MOST_CURVES:
            title += f", with the {_MOST_CURVES} weakest classes that are found"
        points = {name: [(n / 100, value) for n, value in enumerate(values)] for name, values in series.items()}
        yield line_chart(title, "recall", points, y_max=1)


def _confusion(findings: dict[str, Any]) -> dict[str, Any]:
    """Only the classes that occur, so that 80 classes stay readable."""
    counts = Counter({(true, predicted): count for true, predicted, count in findings["confusion"]})
    labels = [*sorted({label for pair in counts for label in pair} - {NOTHING}), NOTHING]
    names = [findings["classes"][label] if label != NOTHING else "(nothing)" for label in labels]
    return {"names": names, "rows": [[counts[true, predicted] for predicted in labels] for true in labels]}
