"""Putting the page together. Jinja escapes everything, so class and file names stay text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2

from detfit.errors import first_line
from detfit.messages import logger, printable
from detfit.report.charts import Chart, line_chart
from detfit.report.sections import Listing, Sections
from detfit.storage import write_file

Rows = Sequence[dict[str, Any]]

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("detfit.report", "."),
    autoescape=True,
    trim_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)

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
    sections: Sections | None,
    problems: Rows,
    metrics: Rows = (),
    system: Rows = (),
    listings: Sequence[Listing] = (),
) -> None:
    page = TEMPLATES.get_template("page.html").render(
        name=folder.name,
        status=status,
        curves=[chart for chart in _run_charts(metrics, system, sections) if chart],
        starts=[row for row in system if row["event"] == "start"],
        incidents=[row for row in system if row["event"] in _INCIDENTS],
        seconds=_seconds(system),
        sections=sections,
        problems=problems,
        listings=listings,
    )
    write_file(folder / "report.html", page.encode())


def _run_charts(metrics: Rows, system: Rows, sections: Sections | None) -> list[Chart | None]:
    resumes = {row["step"] for row in system if row["event"] == "start" and row["step"]}
    last_step = metrics[-1]["step"] if metrics else 0

    def chart(title: str, rows: Rows, keys: Sequence[str], y_max: float = 0) -> Chart | None:
        series = {key.rpartition("/")[2]: sorted((row["step"], row[key]) for row in rows if key in row) for key in keys}
        return line_chart(title, "step", series, resumes, last_step, y_max)

    losses = list(dict.fromkeys(key for row in metrics[:100] for key in row if key.startswith("train/loss")))
    return [
        chart("Loss", metrics, losses),
        chart(f"Validation {sections.score}", metrics, sections.logged, y_max=1) if sections else None,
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
