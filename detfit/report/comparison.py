"""The page of `compare`. It shows the content of comparison.json, and the runs' curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detfit.report.charts import Chart, colours_of, line_chart
from detfit.report.page import TEMPLATES, Rows
from detfit.storage import write_file


class Curves(NamedTuple):
    run: str
    group: str
    rows: Rows  # of its metrics.jsonl


def write_comparison_page(path: Path, content: dict[str, Any], curves: Sequence[Curves]) -> None:
    groups = content["groups"]
    headlines = list(dict.fromkeys(name for group in groups for name in group["scores"]))
    titles = {f"val/{name}": f"{name} in each run's own validation" for name in headlines}
    titles |= {"train/loss": "Loss", "train/lr": "Learning rate"}
    paired = [own["baseline"] for group in groups for own in group["scores"].values() if own["baseline"]]
    page = TEMPLATES.get_template("comparison.html").render(
        content,
        name=path.parent.name,
        headlines=headlines,
        colours=colours_of(group["name"] for group in groups),
        widest=max((abs(end) for own in paired for end in (*own["interval"], own["difference"])), default=0) or 1,
        charts=[chart for key, title in titles.items() if (chart := _chart(title, key, curves))],
        verdict=verdict,
    )
    write_file(path, page.encode())


def verdict(paired: dict[str, Any]) -> str:
    if not paired["beyond_luck"]:
        return "within luck"
    return "better" if paired["interval"][0] > 0 else "worse"


def _chart(title: str, key: str, curves: Sequence[Curves]) -> Chart | None:
    series = {own.run: [(row["step"], row[key]) for row in own.rows if key in row] for own in curves}
    return line_chart(title, "step", series, groups={own.run: own.group for own in curves})
