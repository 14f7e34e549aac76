"""Reading and cutting metrics.jsonl."""

import json

import pytest

from detfit.runs import records
from detfit.runs.records import METRICS, append_rows, copy_records, metrics_from, read_rows, sampled_metrics


def write_run(folder, epochs, steps_per_epoch):
    rows = []
    for epoch in range(epochs):
        steps = range(epoch * steps_per_epoch + 1, (epoch + 1) * steps_per_epoch + 1)
        rows += [{"step": step, "epoch": epoch, "train/lr": 0.1} for step in steps]
        rows.append({"step": steps[-1], "epoch": epoch, "val/bbox_ap": 0.5})
    append_rows(folder / METRICS, rows)
    return rows


@pytest.mark.parametrize("lost_bytes", [0, 1, 9])
@pytest.mark.parametrize(("step", "epochs_closed", "kept"), [(0, 0, 0), (2, 0, 2), (3, 0, 3), (3, 1, 4), (6, 1, 7)])
def test_rows_are_cut_back_to_the_checkpoint_wherever_a_kill_fell(tmp_path, lost_bytes, step, epochs_closed, kept):
    rows, path = write_run(tmp_path, epochs=2, steps_per_epoch=3), tmp_path / METRICS
    path.write_bytes(path.read_bytes()[: -lost_bytes or None])
    copy_records(tmp_path, tmp_path, step, epochs_closed)
    append_rows(path, rows[kept:])
    assert path.read_text() == "".join(json.dumps(row) + "\n" for row in rows)


def test_a_last_row_without_its_line_break_is_kept(tmp_path):
    rows, path = write_run(tmp_path, epochs=1, steps_per_epoch=2), tmp_path / METRICS
    path.write_bytes(path.read_bytes().rstrip())
    copy_records(tmp_path, tmp_path, step=2, epochs_closed=1)
    append_rows(path, [{"step": 3}])
    assert read_rows(path) == [*rows, {"step": 3}]


def test_a_sample_has_every_validation_and_both_ends(tmp_path):
    assert sampled_metrics(tmp_path, steps=4) == []
    rows = write_run(tmp_path, epochs=4, steps_per_epoch=5)
    append_rows(tmp_path / METRICS, [last := {"step": 21, "epoch": 4, "train/lr": 0.1}])
    assert sampled_metrics(tmp_path, steps=20) == [*rows, last]
    assert [row["step"] for row in sampled_metrics(tmp_path, steps=4)] == [1, 5, 6, 10, 11, 15, 16, 20, 21]


def test_a_resume_and_its_report_parse_no_more_of_a_long_run(tmp_path, monkeypatch):
    rows, parsed, loads = write_run(tmp_path, epochs=2, steps_per_epoch=5000), [], json.loads
    monkeypatch.setattr(records.json, "loads", lambda line: parsed.append(line) or loads(line))
    copy_records(tmp_path, tmp_path, step=10_000, epochs_closed=2)
    assert metrics_from(tmp_path, 10_000) == rows[-2:]
    sampled_metrics(tmp_path, steps=50)
    assert len(parsed) < 60
