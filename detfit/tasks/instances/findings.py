"""From an evaluation's stored findings to the sections of the report."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from detfit.report.charts import Chart, line_chart
from detfit.report.sections import Confusion, Sections, WorstImage, figure
from detfit.tasks.findings import scope_notes
from detfit.tasks.instances.metrics.errors import NOTHING

_KINDS = {"bbox": "Box", "segm": "Mask"}
_MOST_CURVES = 6


def sections(findings: dict[str, Any]) -> Sections:
    threshold = findings["threshold"]
    tiles: dict[str, float | None] = {}
    for kind, scores in findings["scores"].items():
        metrics = scores.get("metrics") or scores["figures"]  # the name in c3dfa86's run folders
        tiles |= {f"{_KINDS[kind]} AP": metrics["ap"], f"{_KINDS[kind]} AP50": metrics["ap50"]}
    tiles["The model's threshold" if findings.get("threshold_is_given") else "Best-F1 threshold"] = threshold
    intervals = {f"{_KINDS[kind]} AP": bounds for kind, bounds in findings.get("intervals", {}).items()}
    verdict = (
        "No detection matches any object, so there is no threshold to suggest. Train for longer, and look at the "
        "labels with `check`."
        if threshold is None
        else f"At that threshold, with boxes matched from IoU 0.5: precision {figure(findings['precision'])}, recall "
        f"{figure(findings['recall'])}, F1 {figure(findings['f1'])}."
    )
    return Sections(
        tiles,
        [*scope_notes(findings, intervals), verdict],
        "AP",
        ["val/bbox_ap", "val/segm_ap", "val/bbox_ap50", "val/segm_ap50"],
        {f"{_KINDS[kind]} AP": scores["ap_by_class"] for kind, scores in findings["scores"].items()},
        {"Precision and recall": [chart for chart in _precision_recall(findings) if chart]},
        _confusion(findings),
        [
            WorstImage(own["name"], f"{own['missed']} missed, {own['false_alarms']} false", own.get("pictures", []))
            for own in findings["worst"]
        ],
    )


def _precision_recall(findings: dict[str, Any]) -> Iterator[Chart | None]:
    for kind, scores in findings["scores"].items():
        curves = scores["precision_at_iou50"]
        # A class that is never found has a flat line, which the table of AP already tells.
        shown = dict(sorted(curves.items(), key=lambda item: (not any(item[1]), sum(item[1])))[:_MOST_CURVES])
        mean = [sum(values) / len(curves) for values in zip(*curves.values(), strict=True)]
        series = ({"(all classes)": mean} if len(curves) > 1 else {}) | shown
        title = f"{_KINDS[kind]} precision at IoU 0.5"
        if len(curves) > _MOST_CURVES:
            title += f", with the {_MOST_CURVES} weakest classes that are found"
        points = {name: [(n / 100, value) for n, value in enumerate(values)] for name, values in series.items()}
        yield line_chart(title, "recall", points, y_max=1)


def _confusion(findings: dict[str, Any]) -> Confusion:
    """Only the classes that occur, so that 80 classes stay readable."""
    counts = Counter({(true, predicted): count for true, predicted, count in findings["confusion"]})
    labels = [*sorted({label for pair in counts for label in pair} - {NOTHING}), NOTHING]
    names = [findings["classes"][label] if label != NOTHING else "(nothing)" for label in labels]
    rows = [[counts[true, predicted] for predicted in labels] for true in labels]
    return Confusion("Rows are the truth and columns the prediction, at the threshold above.", names, rows)
