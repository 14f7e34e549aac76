"""The whole way on real data: train, score, correct labels, add images and a class, train on, and compare."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

from harness import TINY, checkpoint, run
from tests.helpers import load


def copy_images(source, stems, without=None):
    for folder in ("JPEGImages", "Annotations"):
        Path("data", folder).mkdir(parents=True, exist_ok=True)
    for stem in stems:
        shutil.copy(source / f"JPEGImages/{stem}.jpg", "data/JPEGImages")
        labels = ElementTree.parse(source / f"Annotations/{stem}.xml")
        for item in labels.findall(f"object[name='{without}']"):
            labels.getroot().remove(item)
        labels.write(f"data/Annotations/{stem}.xml")


def training_images():
    """Their content, by name, as a run on the folder would divide it now."""
    train = load("data", with_validation=True).splits["train"]
    return {train.name(position): train.path(position).read_bytes() for position in range(len(train))}


def test_the_second_round_scores_no_image_that_either_model_trained_on(real_data):
    source = real_data / "bccd_voc"
    stems = sorted(file.stem for file in (source / "Annotations").iterdir())[:50]
    copy_images(source, stems[:25], without="Platelets")
    mistaken = Path(f"data/Annotations/{stems[0]}.xml")
    mistaken.write_text(mistaken.read_text().replace("WBC", "RBC"))
    first = training_images()
    run("train", *TINY, "model.masks=false", "data.root=data", "image_size=128", "epochs=2", "run_dir=first")
    run("eval", "checkpoint=first", "run_dir=scores")
    assert len(list(Path("scores/failures/images").iterdir())) == 25 - len(first) > 0

    copy_images(source, stems)
    for number, name in enumerate(list(first)[:10]):  # the new batch has old images under new names
        stem, copy = Path(name).stem, f"upload-{number}"
        shutil.copy(f"data/JPEGImages/{stem}.jpg", f"data/JPEGImages/{copy}.jpg")
        Path(f"data/Annotations/{copy}.xml").write_text(
            Path(f"data/Annotations/{stem}.xml").read_text().replace(stem, copy)
        )
    second = training_images()
    run("train", "recipe=first", "init_from=first", "run_dir=second")
    output = run("compare", "runs=[first,second]", "run_dir=compared").output

    content = json.loads(Path("compared/comparison.json").read_text())
    scored = [Path("data/JPEGImages", Path(name).name).read_bytes() for name in content["image_names"]]
    assert len(scored) >= 5 and not set(scored) & {*first.values(), *second.values()}
    old, new = content["groups"]
    assert sorted(content["classes"]) == ["RBC", "WBC"] and "Not every run knows Platelets" in output
    assert [group["scores"]["bbox_ap"]["by_class"]["Platelets"] is None for group in (old, new)] == [True, False]
    assert old["data"]["training images"] == [len(first)] and new["data"]["training images"] == [len(second)]
    assert new["scores"]["bbox_ap"]["baseline"]["baseline"] == old["scores"]["bbox_ap"]["score"]
    assert "Platelets" in checkpoint(Path("second"))["detfit"]["blueprint"]["classes"]
