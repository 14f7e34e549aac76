"""One small dataset, and a writer for each format that saves it as that format's tools do."""

import json
from itertools import groupby

import numpy as np
from PIL import Image

from detfit.datasets.masks import polygon_rle, rle_pixels, segmentation
from tests.helpers import coco, write_image, write_text

HEIGHT, WIDTH = SIZE = 80, 100
CLASSES = ["cat", "señal"]
# Each image's objects as (class, outline). Edges lie between pixels, so that a mask has the box of its outline.
SCENES = {
    "a": [("cat", [10, 20, 40, 20, 40, 40, 25, 60, 10, 60]), ("señal", [50, 5, 90, 5, 90, 30, 70, 30, 70, 70, 50, 70])],
    "b": [("señal", [5, 10, 60, 10, 60, 50, 5, 50])],
    "c": [],
}


def corners(outline):
    return min(outline[::2]), min(outline[1::2]), max(outline[::2]), max(outline[1::2])


def box(outline):
    x1, y1, x2, y2 = corners(outline)
    return [x1, y1, x2 - x1, y2 - y1]


def points(outline, scale=(1, 1)):
    return (np.reshape(outline, (-1, 2)) * scale).tolist()


def pixels(outline):
    return rle_pixels(polygon_rle([outline], SIZE))


def mask_of(split, row):
    size = split.size(split.objects.images[row])
    stored = segmentation(split.objects, row, size)
    if stored is None:
        return np.zeros(size, np.uint8)
    return rle_pixels(stored if isinstance(stored, dict) else polygon_rle(stored, size))


def write_json(path, content):
    return write_text(path, json.dumps(content, ensure_ascii=False, indent=1))


def write_png(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)


def as_coco(root):
    objects = [(number, *item) for number, items in enumerate(SCENES.values(), 1) for item in items]
    records = [
        {"image_id": number, "category_id": CLASSES.index(name), "bbox": box(outline), "segmentation": [outline]}
        for number, name, outline in objects
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES)]
    write_json(root / "a.json", coco(records, [{"file_name": f"{stem}.jpg"} for stem in SCENES], categories))


def as_yolo(root):
    write_text(root / "classes.txt", "\n".join(CLASSES))
    for stem, items in SCENES.items():
        rows = [[CLASSES.index(name), *np.ravel(points(o, (1 / WIDTH, 1 / HEIGHT)))] for name, o in items]
        write_text(root / f"labels/{stem}.txt", "\n".join(" ".join(map(str, row)) for row in rows))


def as_voc(root):
    def element(name, outline):
        sides = zip(("xmin", "ymin", "xmax", "ymax"), corners(outline), strict=True)
        bndbox = "".join(f"<{tag}>{value}</{tag}>" for tag, value in sides)
        polygon = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(points(outline), 1))
        return f"<object><name>{name}</name><bndbox>{bndbox}</bndbox><polygon>{polygon}</polygon></object>\n"

    for stem, items in SCENES.items():
        head = f"<filename>{stem}.jpg</filename><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n"
        objects = "".join(element(*item) for item in items)
        write_text(root / f"Annotations/{stem}.xml", f"<annotation>{head}{objects}</annotation>")


def labelme_file(shapes, name="a.jpg"):
    head = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": name, "imageData": None}
    return head | {"imageHeight": HEIGHT, "imageWidth": WIDTH}


def as_labelme(root):
    for stem, items in SCENES.items():
        shapes = [{"label": name, "points": points(o), "group_id": None, "shape_type": "polygon"} for name, o in items]
        write_json(root / f"images/{stem}.json", labelme_file(shapes, f"{stem}.jpg"))


def via_images(regions_of=list, label=str):
    def region(name, outline):
        shape = {"name": "polygon", "all_points_x": outline[::2], "all_points_y": outline[1::2]}
        return {"shape_attributes": shape, "region_attributes": {"kind": label(name)}}

    images = {f"{stem}.jpg": regions_of(region(*item) for item in items) for stem, items in SCENES.items()}
    return {f"{name}9": {"filename": name, "size": 9, "regions": own} for name, own in images.items()}


def as_via_1(root):
    write_json(root / "via_region_data.json", via_images(lambda regions: dict(enumerate(regions))))


def as_via_2(root):
    write_json(root / "via_export.json", via_images())


def as_via_project(root):
    attributes = {"region": {"kind": {"type": "dropdown", "options": dict(enumerate(CLASSES))}}, "file": {}}
    images = via_images(label=lambda name: str(CLASSES.index(name)))
    write_json(root / "project.json", {"_via_settings": {}, "_via_img_metadata": images, "_via_attributes": attributes})


def cvat_file(shapes_by_name, subset=lambda name: "default"):
    images = "".join(
        f'<image id="{n}" name="{name}" subset="{subset(name)}" width="{WIDTH}" height="{HEIGHT}">\n{shapes}</image>\n'
        for n, (name, shapes) in enumerate(shapes_by_name.items())
    )
    return f"<annotations>\n<version>1.1</version><meta/>\n{images}</annotations>"


def _as_cvat(root, element):
    shapes = {f"{stem}.jpg": "".join(element(*item) for item in items) for stem, items in SCENES.items()}
    write_text(root / "annotations.xml", cvat_file(shapes))


def as_cvat_polygons(root):
    def element(name, outline):
        written = ";".join(f"{x:.2f},{y:.2f}" for x, y in points(outline))
        return f'<polygon label="{name}" points="{written}"/>'

    _as_cvat(root, element)


def as_cvat_masks(root):
    def element(name, outline):
        x, y, width, height = box(outline)
        row_by_row = [0, *pixels(outline)[y : y + height, x : x + width].ravel()]
        runs = [len(list(run)) for _, run in groupby(row_by_row)]
        rle = ", ".join(map(str, [runs[0] - 1, *runs[1:]]))
        return f'<mask label="{name}" rle="{rle}" left="{x}" top="{y}" width="{width}" height="{height}"/>'

    _as_cvat(root, element)


def label_studio_task(values, image="a.jpg", **annotation):
    sizes = {"original_width": WIDTH, "original_height": HEIGHT}
    result = [{"id": f"r{n}", "type": list(value)[-1], "value": value} | sizes for n, value in enumerate(values)]
    return {"id": 1, "annotations": [{"result": result} | annotation], "data": {"image": image}}


def _label_studio_values(items):
    return [{"points": points(o, (100 / WIDTH, 100 / HEIGHT)), "polygonlabels": [name]} for name, o in items]


def as_label_studio(root):
    upload = "/data/upload/3/0badcafe-{}.jpg"
    tasks = [label_studio_task(_label_studio_values(items), upload.format(stem)) for stem, items in SCENES.items()]
    write_json(root / "project-3-at-2025-01-02.json", tasks)


def as_label_studio_min(root):
    sizes = {"original_width": WIDTH, "original_height": HEIGHT}
    values = {stem: [value | sizes for value in _label_studio_values(items)] for stem, items in SCENES.items()}
    write_json(root / "min.json", [{"image": f"s3://set/{stem}.jpg", "label": own} for stem, own in values.items()])


def as_masks(root):
    for stem, items in SCENES.items():
        for wanted in CLASSES:
            masks = [pixels(outline) * number for number, (name, outline) in enumerate(items, 1) if name == wanted]
            write_png(root / f"masks/{wanted}/{stem}.png", sum(masks, np.zeros(SIZE, np.uint8)))


def as_csv(root):
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
    for stem, items in SCENES.items():
        objects = [[name, *corners(outline)] for name, outline in items] or [[""] * 5]
        rows += [[f"{stem}.jpg", WIDTH, HEIGHT, *cells] for cells in objects]
    write_text(root / "_annotations.csv", "\n".join(",".join(map(str, row)) for row in rows))


WRITERS = {name.removeprefix("as_"): writer for name, writer in dict(globals()).items() if name.startswith("as_")}


def export(root, name):
    for stem in SCENES:
        write_image(root / f"images/{stem}.jpg")
    WRITERS[name](root)
    return root


def objects_by_image(dataset, name="train"):
    """Each image's objects as (class, box)."""
    split = dataset.splits[name]
    labels, boxes = split.objects.labels, split.objects.boxes.round(6).tolist()
    return [[(dataset.classes[labels[row]], boxes[row]) for row in split.object_rows(at)] for at in range(len(split))]
