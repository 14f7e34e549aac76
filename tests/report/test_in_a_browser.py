import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detfit.datasets.coco_json import truth_rows
from detfit.datasets.intake import load_annotations
from detfit.datasets.masks import polygon_rle
from detfit.tasks.instances.failures import write_failures
from harness import run
from tests.helpers import coco, edit_json, tiny_config, write_coco, write_text

pytestmark = pytest.mark.slow

SCRIPT, HOSTILE_FILE = "<script>", '<img src=x onerror=alert(1)>"&amp;.jpg'
PHONE = {"width": 390, "height": 800}
BOX, SHIFTED, ELSEWHERE = [10, 20, 30, 40], [24, 20, 30, 40], [60, 5, 30, 20]


def outline(box):
    x, y, width, height = box
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def result(image, box, score, category=1, mask=None):
    rle = polygon_rle(outline(mask or box), (80, 100))
    rle["counts"] = rle["counts"].decode()
    return {"image_id": image, "category_id": category, "bbox": box, "score": score, "segmentation": rle}


@pytest.fixture(scope="module")
def scores(made_once):
    """An evaluation whose best threshold is 0.6. Images 1 to 6 each have one kind of error there, and 7 to 9 none."""

    def make(root):
        objects = [{"image_id": image, "segmentation": outline(BOX)} for image in range(1, 10)]
        objects[2]["category_id"] = 2
        images = [{"file_name": HOSTILE_FILE}, *[{}] * 8]
        write_coco(root, coco(objects, images, [{"id": 1, "name": "cat"}, {"id": 2, "name": SCRIPT}]))
        (root / "images/1.jpg").rename(root / "images" / HOSTILE_FILE)
        results = [
            result(1, ELSEWHERE, 0.1),  # false below the threshold; the object is missed
            result(2, BOX, 0.9),
            result(2, BOX, 0.8),  # false
            result(3, BOX, 0.7),  # of the wrong class, which casts doubt on the label
            result(4, SHIFTED, 0.7),  # a poor box
            result(5, BOX, 0.9, mask=[10, 20, 10, 10]),  # a poor mask
            result(6, BOX, 0.9),
            result(6, ELSEWHERE, 0.95, category=2),  # false, and perhaps unlabelled
            *(result(image, BOX, 0.6) for image in (7, 8, 9)),
        ]
        write_text(root / "results.json", json.dumps(results))
        files = ("annotations=annotations.json", "predictions=results.json", "data.val.images=images")
        run("eval", *files, "run_dir=scores", cwd=root)

    return made_once("failures", make) / "scores"


@pytest.fixture
def browser(scores, visit):
    return visit(scores / "failures/index.html")


def counts(page):
    return {
        kind: int(page.inner_text(f"[data-count={kind}]")) for kind in ("missed", "false", "class", "poor", "label")
    }


def names(page):
    return page.locator(".card bdi").all_inner_texts()


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def exported(page, button):
    with page.expect_download() as download:
        page.click(button)
    return Path(download.value.path()).read_text().splitlines()


def test_the_report_leads_to_a_browser_that_agrees_with_it(scores, visit):
    page = visit(scores / "report.html")
    text = page.inner_text("body")
    assert SCRIPT in text and HOSTILE_FILE in text and page.locator("script").count() == 0
    assert "Missed\t1\nFalse\t2\nWrong class\t1\nPoor box or mask\t2\nLikely label mistake\t2" in text
    assert "precision 0.600, recall 0.667" in text and page.locator(".plot svg").count() == 2 and fits_a_phone(page)
    page.click("text=Browse the failures")
    page.wait_for_selector(".card")
    assert counts(page) == {"missed": 1, "false": 2, "class": 1, "poor": 2, "label": 2}
    assert page.inner_text("#summary") == "6 of 9 images; precision 0.600, recall 0.667" and fits_a_phone(page)


def test_the_filters_and_the_threshold_change_what_is_shown(browser):
    for kind, shown in {"Missed": [HOSTILE_FILE], "Poor box": ["4.jpg", "5.jpg"], "Likely": ["3.jpg", "6.jpg"]}.items():
        browser.click(f"#kinds >> text={kind}")
        assert names(browser) == shown
    browser.click("text=Any error")
    browser.select_option("#class", label=SCRIPT)
    assert names(browser) == ["3.jpg", "6.jpg"] == exported(browser, "#export-shown")
    browser.select_option("#class", "")
    browser.fill("#threshold", "0.85")
    assert counts(browser) == {"missed": 6, "false": 1, "class": 0, "poor": 1, "label": 1}
    browser.fill("#threshold", "0.05")
    assert counts(browser)["false"] == 3
    browser.fill("#search", "4.J")
    assert names(browser) == ["4.jpg"]


def test_the_viewer_works_from_the_keyboard(browser):
    def press(*keys):
        for key in keys:
            browser.keyboard.press(key)

    def view():
        return [float(number) for number in browser.get_attribute("#stage", "viewBox").split()]

    press("ArrowRight", "m", "ArrowRight", "ArrowRight", "Enter")
    assert browser.inner_text("#name") == "3.jpg" and f"labelled {SCRIPT}" in browser.inner_text("#errors")
    browser.wait_for_selector("#stage path")
    browser.eval_on_selector("#stage image", "picture => picture.decode()")
    assert browser.locator("#stage text").all_text_contents() == ["cat 0.70", SCRIPT]
    assert (
        list(
            browser.eval_on_selector(
                "#stage .object path + path", "e => {let b = e.getBBox(); return [b.x, b.y, b.width, b.height]}"
            )
        )
        == BOX
    )
    press("t")
    assert browser.locator("#stage text").all_text_contents() == ["cat 0.70"]
    press("p")
    assert browser.locator("#stage g").count() == 0 and view() == [0, 0, 100, 80]
    press("+", "Shift+ArrowRight")
    assert view()[2] == pytest.approx(100 / 1.5) and view()[0] > 100 / 6
    press("0", "m", "ArrowRight", "]", "]", "]")
    assert browser.inner_text("#name") == "4.jpg" and browser.inner_text("#errors") == "Missed: cat"
    press("Escape")
    browser.wait_for_function("() => document.activeElement.title === '4.jpg'")
    browser.reload()
    assert exported(browser, "#export-marked") == [HOSTILE_FILE, "3.jpg"] and browser.locator("img").count() == 0


def test_masks_are_decoded_as_pycocotools_encodes_them(browser):
    mask = np.random.default_rng(0).random((40, 70)) < np.linspace(-0.3, 1.3, 70)  # with empty and full columns
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    inside = """counts => {
        const area = new Path2D(maskPaths(counts, 40).area), canvas = new OffscreenCanvas(1, 1).getContext("2d");
        const centres = length => Array.from({length}, (_, n) => n + 0.5);
        return centres(40).map(y => centres(70).map(x => canvas.isPointInPath(area, x, y)));
    }"""
    assert browser.evaluate(inside, rle) == mask.tolist()


def test_it_stays_quick_with_5000_images(visit, tmp_path):
    random, images = np.random.default_rng(0), range(5000)
    objects = [{"image_id": image + 1, "bbox": [12 * n, 20, 10, 40], "area": 400} for image in images for n in range(7)]
    write_text(tmp_path / "truth.json", json.dumps(coco(objects, [{}] * len(images))))
    dataset = load_annotations(tmp_path / "truth.json", tiny_config().data)
    boxes = random.uniform([0, 15, 8, 30], [80, 25, 12, 50], (len(images), 30, 4)).tolist()
    found = [
        {"image_id": image, "category_id": 0, "bbox": box, "score": random.uniform(0.05, 1)}
        for image in images
        for box in boxes[image]
    ]
    write_failures(tmp_path, dataset, "val", images, truth_rows(dataset.splits["val"], False), found, [], 0.5)
    page = visit(tmp_path / "failures/index.html")
    profiler = page.context.new_cdp_session(page)
    profiler.send("Performance.enable", {"timeDomain": "threadTicks"})  # CPU time, whatever else the machine does
    for threshold in ("0.1", "0.3", "0.2", "0.05"):
        page.fill("#threshold", threshold)
    metrics = {metric["name"]: metric["value"] for metric in profiler.send("Performance.getMetrics")["metrics"]}
    assert metrics["TaskDuration"] / 4 < 0.6 and page.inner_text("#page") == "Page 1 of 105"
    first = names(page)
    page.click("#page-on")
    assert len(first) == len(names(page)) == 48 and not set(first) & set(names(page))


def test_a_runs_report_and_the_comparison_keep_names_as_text(tiny, shapes, visit, tmp_path):
    for file in (shutil.copytree(shapes, tmp_path / "data") / "annotations").iterdir():
        edit_json(file, lambda content: content["categories"][0].update(name=SCRIPT))
    sweep = ("--multirun", "seed=0,1", "optim.lr=1e-3,2e-3", "epochs=1", "trainer.limit_train_batches=2")
    run(*tiny, *sweep, "data.root=data", "run_dir=<b>sweep")
    run("compare", "runs=<b>sweep", "run_dir=compared")
    page = visit(tmp_path / "<b>sweep/0/report.html")
    assert SCRIPT in page.inner_text("body") and page.locator(".plot svg").count() >= 4 and fits_a_phone(page)
    page = visit(tmp_path / "compared/report.html")
    text = page.inner_text("body")
    assert SCRIPT in text and "<b>sweep/1 and 1 more" in text and "optim.lr\t0.001\t0.002" in text
    assert page.locator("script").count() == 0 and fits_a_phone(page)
    lines = page.locator("figure:has-text('Loss') .lines path")
    colours = [line.get_attribute("stroke") for line in lines.all()]
    assert len(colours) == 4 and len(set(colours)) == 2
