import re
import time

import pytest

import gpu_report
from gpu_report import Machine, PartError


def test_on_two_gpus_a_failed_part_hides_no_other_and_the_ratios_are_right(tmp_path, monkeypatch):
    def benchmark(machine, side, devices, deadline):
        if (side, devices) == ("compiled", 1):
            raise PartError("no compiler")
        seconds = {"stock": 0.4, "eager": 0.2, "compiled": 0.1}[side] / {1: 1, 2: 1.6}[devices]
        figures = {"step_seconds": seconds, "waiting": 0.05, "peak_bytes": 3e9, "kernels": {"conv|3": 0.25}}
        return figures | {"side": side, "devices": devices, "batch": 16}

    monkeypatch.setattr(gpu_report.medium, "write_dataset", lambda *_: None)
    monkeypatch.setattr(gpu_report, "benchmark", benchmark)
    for name, part in {"cuda_tests": lambda *_: 1 / 0, "doctor": lambda *_: "fine", "resume": lambda *_: ""}.items():
        monkeypatch.setattr(gpu_report, name, part)
    parts = gpu_report.run_parts(Machine(2, tmp_path, 600))
    assert [part.name for part in parts if part.status == "failed"] == ["CUDA tests", "Benchmark on 1 GPU: compiled"]
    text = re.sub(" +", " ", gpu_report.page(["A", "B"], parts))
    assert "| eager | 2 | 16 | 128.00 | 2.00 | 0.80 | 3.00 | 5% |" in text
    assert "| compiled | 2 | 16 | 256.00 | 4.00 | - | 3.00 | 5% |" in text
    assert all(words in text for words in ("no compiler", "ZeroDivisionError", "fine", "| `conv/3` | 25.0% |"))


def test_a_part_is_ended_at_its_deadline(tmp_path):
    with pytest.raises(PartError, match="ran out of time"):
        Machine(0, tmp_path, 1).run(["timeit", "-n1", "import time; time.sleep(600)"], time.monotonic() + 0.5)


@pytest.mark.variant
@pytest.mark.timeout(700)
def test_without_a_gpu_the_short_form_passes_and_marks_the_rest(tmp_path):
    statuses = [part.status for part in gpu_report.run_parts(Machine(0, tmp_path, 1200))]
    assert statuses == ["passed"] * 4 + ["not run"] * 4
