import shutil
from html.parser import HTMLParser

from harness import checkpoint, fault, run
from tests.helpers import USER_CODE, edit_json

HOSTILE = '</svg><script>alert("{{ 7 * 7 }}")</script>&amp;'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_run_has_a_whole_self_contained_report(trained):
    page = Page(trained)
    threshold = checkpoint(trained)["detfit"]["state"]["last_validation"]["val/best_f1_threshold"]
    headings = [
        "Loss",
        "Learning rate",
        "Validation AP",
        "Memory",
        "AP by class",
        "Confusion",
        "Worst images",
        "Where the time went",
    ]
    assert [text for text in [*headings, f"Best-F1 threshold{threshold:.3f}"] if text not in page.text] == []
    sources = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert sources and all(source.startswith("data:image/jpeg") for source in sources)


def test_the_report_is_current_and_whole_across_resumes(tiny, tmp_path):
    run(*tiny, "run_dir=run", "stop_at_step=2")
    assert "no validation yet" in Page(tmp_path / "run").text
    run("train", "resume=run", "stop_at_step=5", "trainer.devices=2")
    run("train", "resume=run", "stop_at_step=6")
    text = Page(tmp_path / "run").text
    assert all(
        part in text
        for part in ("Step 6 of 8", "Started at step 0 on 1 CPU rank", "Resumed at step 2 on 2 CPU ranks", "at step 4")
    )


def test_names_stay_text_also_with_no_detections(shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    for file in (root / "annotations").iterdir():
        edit_json(file, lambda content: content["categories"][0].update(name=HOSTILE))
        edit_json(file, lambda content: content["images"][0].update(file_name="<b onclick=x>.png"))
    run("train", *USER_CODE, "model=branching", "data.root=data", "epochs=1", "run_dir=run")
    run("eval", "checkpoint=run", "trust_code=true", "run_dir=scores")
    for page in (Page(tmp_path / "run"), Page(tmp_path / "scores")):
        assert HOSTILE in page.text and "<b onclick=x>.png" in page.text and "No detection matches" in page.text
        assert not [tag for tag, attributes in page.tags if tag == "script" or "onclick" in attributes]


def test_a_failure_to_draw_does_not_stop_training(tiny, tmp_path):
    assert "report.html could not be drawn" in run(*tiny, *fault("BrokenCharts"), "run_dir=run").output
    assert checkpoint(tmp_path / "run")["global_step"] == 8
