import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
from PIL import ExifTags, Image

import detfit
from detfit import runtime
from harness import run
from tests import tiny_hub

PROJECT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def exported(trained, made_once):
    """Tracing is slow, so the tests share one file."""

    def make(path):
        assert "agrees with PyTorch" in run("export", f"checkpoint={trained}", f"output={path}").output

    return made_once("model.onnx", make)


def scores_of(checkpoint, *settings):
    folder = Path(f"scores of {Path(checkpoint).name}")
    run("eval", f"checkpoint={checkpoint}", *settings, f"run_dir={folder}")
    content = json.loads((folder / "metrics.json").read_text())
    return {key: content[key] for key in ("bbox_ap", "segm_ap", "images") if key in content}


def assert_same(found, expected, pixels=0.5, score=0.01):
    assert len(expected) > 0 and found.names[0] == expected.names[0]
    assert found.scores[0] == pytest.approx(expected.scores[0], abs=score)
    assert np.abs(found.boxes[:5] - expected.boxes[0]).max(axis=1).min() < pixels


def assert_graph_agrees(path, run_dir, image_path):
    """Without the runner, at a size that the graph has to change."""
    session = onnxruntime.InferenceSession(path)
    assert [item.name for item in session.get_inputs()] == ["image"]
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    image = Image.open(image_path).resize((128, 96))
    boxes, scores, labels, *_ = session.run(None, {"image": np.asarray(image)})
    (expected,) = detfit.load(run_dir, device="cpu").predict(image, threshold=0)
    assert classes[labels[0]] == expected.names[0]
    np.testing.assert_allclose(scores[0], expected.scores[0], atol=0.02)
    assert np.abs(boxes[:5] - expected.boxes[0]).max(axis=1).min() < 1


def test_the_file_gets_the_checkpoints_score_and_knows_its_run_and_its_training_images(exported, trained, shapes):
    expected = scores_of(trained)
    assert expected["segm_ap"] > 0.05
    assert scores_of(exported, f"data.root={shapes}", "trainer.devices=2") == pytest.approx(expected, abs=0.005)
    about = onnxruntime.InferenceSession(exported).get_modelmeta().custom_metadata_map
    assert json.loads(about["run"]) == json.loads((trained / "run.json").read_text())
    shutil.copytree(shapes / "train", "seen/images")
    shutil.copy(shapes / "annotations/instances_train.json", "seen/annotations.json")
    assert "was trained on" in run("eval", f"checkpoint={exported}", "data.root=seen", expect=2).output


def test_predict_takes_the_file(exported, trained, shapes):
    for name, checkpoint in {"file": exported, "run": trained}.items():
        settings = (f"source={shapes}/val", "data.classes=[square]", "threshold=0.5", "pictures=false")
        run("predict", f"checkpoint={checkpoint}", *settings, f"run_dir={name}")
    counts = Path("file/counts.csv").read_text("utf-8-sig")
    assert counts == Path("run/counts.csv").read_text("utf-8-sig") and "triangle" not in counts
    assert {row["category_id"] for row in json.loads(Path("file/predictions.json").read_text())} == {5}
    assert "built in" in run("predict", f"checkpoint={exported}", "source=.", "image_size=96", expect=2).output
    assert "exists" in run("export", f"checkpoint={trained}", f"output={exported}", expect=2).output


def test_the_graph_runs_alone_and_its_cap_can_be_raised(exported, trained, shapes):
    assert_graph_agrees(exported, trained, shapes / "val/val_0000.png")
    session, image = onnxruntime.InferenceSession(exported), np.asarray(Image.open(shapes / "val/val_0000.png"))
    few, many = (session.run(None, {"image": image, "max_detections": np.array(most)})[1] for most in (2, 400))
    assert len(few) == 2 < len(many)


@pytest.mark.slow
def test_the_docs_program_runs_on_the_runners_wheel_without_torch(exported, trained, shapes, tmp_path):
    for name in ("detfit", "runner"):
        shutil.copytree(PROJECT / name, tmp_path / "src" / name, ignore=shutil.ignore_patterns("build", "__pycache__"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", "src/runner"]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(*Path("dist").iterdir()).extractall("site")
    shutil.copy(exported, "model.onnx")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.open(shapes / "val/val_0000.png").transpose(Image.Transpose.ROTATE_90).save("photo.jpg", exif=exif)
    page = (PROJECT / "docs/using-a-model.md").read_text()
    (program,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "runtime.load" in code]
    script = f"""
import json, sys
class OnlyTheRunnersLibraries:
    def find_spec(name, *_):
        if name.partition(".")[0] not in {{*sys.stdlib_module_names, "numpy", "PIL", "onnxruntime", "detfit"}}:
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, OnlyTheRunnersLibraries)
sys.path.insert(0, "site")
{program}
print(json.dumps([runtime.__file__, found.boxes.tolist(), found.areas.tolist()]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    file, boxes, areas = json.loads(done.stdout.splitlines()[-1])
    (expected,) = detfit.load(trained, device="cpu").predict("photo.jpg")
    assert Path(file).resolve().is_relative_to(tmp_path / "site") and len(expected) > 0
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.5)
    np.testing.assert_allclose(areas, expected.areas, rtol=0.05)


def test_openvino_finds_what_onnxruntime_finds(exported, shapes):
    image = shapes / "val/val_0000.png"
    assert_same(*(runtime.load(exported, engine).predict(image, 0.1)[0] for engine in ("openvino", "onnxruntime")))
    assert sys.modules["openvino_telemetry"] is None


def test_a_fixed_graph_in_fp16_takes_batches_and_has_nothing_that_tensorrt_refuses(exported, trained, shapes):
    output = run("export", f"checkpoint={trained}", "output=fixed.onnx", "fixed=true", "batch=2", "fp16=true").output
    graph = onnx.load("fixed.onnx").graph
    assert "TensorRT" not in output and onnx.TensorProto.FLOAT16 in {item.data_type for item in graph.initializer}
    assert all(side.dim_value for item in (*graph.input, *graph.output) for side in item.type.tensor_type.shape.dim)
    assert not {"NonZero", "If", "Loop"} & {node.op_type for node in graph.node}
    images = [Image.open(shapes / f"val/val_000{number}.png").resize((150, 150)) for number in range(3)]
    expected = runtime.load(exported).predict(images, 0.1)
    for engine in ("onnxruntime", "openvino"):
        for pair in zip(runtime.load("fixed.onnx", engine).predict(images, 0.1), expected, strict=True):
            assert_same(*pair, pixels=2, score=0.03)


def test_a_tiled_16_bit_box_model_gets_the_checkpoints_score(tiny, trained, shapes):
    shutil.copytree(shapes, "deep")
    for path in Path("deep").glob("*/*.png"):
        tifffile.imwrite(path.with_suffix(".tif"), np.asarray(Image.open(path), np.uint16) * 4 + 9000)
        path.unlink()
    for path in Path("deep/annotations").iterdir():
        path.write_text(path.read_text().replace(".png", ".tif"))
    recipe = ("model.masks=false", "model.score_threshold=0.02", "tiles.size=128")
    recipe += ("model.refine_boxes=true", "model.box_voting=true")
    data = ("data.root=deep", "data.pixel_range=[9000,10020]")
    run(*tiny, *recipe, *data, f"init_from={trained}", "stop_at_step=1", "run_dir=run")
    run("export", "checkpoint=run", "output=model.onnx")
    expected = scores_of("run")
    assert expected["bbox_ap"] > 0.02
    assert scores_of("model.onnx", "data.root=deep") == pytest.approx(expected, abs=0.005)


@pytest.mark.variant
def test_a_graph_takes_any_batch(exported, trained, shapes):
    run("export", f"checkpoint={trained}", "output=any.onnx", "batch=any")
    images = sorted((shapes / "val").iterdir())[:6]
    found, expected = (detfit.load(path, device="cpu").predict(images, 0.1) for path in ("any.onnx", exported))
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("option", [pytest.param("detr", marks=pytest.mark.variant), "dfine"])
def test_detr_exports_and_dfine_is_refused(shapes, tmp_path, option):
    tiny_hub.save(option, tmp_path / "hub")
    run("train", f"data.root={shapes}", f"model={option}", "model.name=hub", "stop_at_step=1", "run_dir=run")
    output = run("export", "checkpoint=run", "output=model.onnx", expect=2 if option == "dfine" else 0).output
    if option == "dfine":
        assert "cannot be exported to ONNX" in output and not (tmp_path / "model.onnx").exists()
    else:
        assert_graph_agrees("model.onnx", tmp_path / "run", shapes / "val/val_0000.png")


def test_the_onnx_file_of_an_earlier_release_still_predicts_and_is_scored():
    release = PROJECT / "tests/released/060ddda"
    files = release / "model.onnx", release / "model.safetensors"
    assert_same(*(detfit.load(path, device="cpu").predict(release / "data/val/val_0000.png", 0.1)[0] for path in files))
    found, expected = (scores_of(path, f"data.root={release}/data") for path in files)
    assert found == pytest.approx(expected, abs=0.005)


def test_another_programs_file_is_refused():
    Path("text.onnx").write_text("no graph")
    assert "Give an ONNX file" in run("predict", "checkpoint=text.onnx", "source=.", expect=2).output


def test_the_weights_file_serves_predict_and_init_from_but_not_resume(tiny, trained, shapes, tmp_path):
    run("export", f"checkpoint={trained}", "output=model.safetensors")
    assert (tmp_path / "model.safetensors").stat().st_size < (trained / "checkpoints/best.ckpt").stat().st_size / 3
    small, whole = (detfit.load(path, device="cpu") for path in ("model.safetensors", trained))
    image = shapes / "val/val_0000.png"
    assert small.threshold == whole.threshold
    assert small.predict(image, 0)[0].to_coco(1) == whole.predict(image, 0)[0].to_coco(1) != []
    assert "classes carried over by name: disc" in run(*tiny, "init_from=model.safetensors", "stop_at_step=1").output
    assert "weights only" in run("train", "resume=model.safetensors", expect=2).output
