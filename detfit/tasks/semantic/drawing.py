"""An image tinted by class, with a legend along its top."""

from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw

from detfit.report.drawing import Shape, caption_of, colour_of, font_of, tinted

_GAP = 3


def draw(image: Image.Image, shapes: Iterable[Shape], classes: Sequence[str]) -> Image.Image:
    picture, drawn = tinted(image, shapes)
    canvas, font = ImageDraw.Draw(picture), font_of(max(10, max(picture.size) // 55))
    left = top = 0
    for label in sorted({shape.label for shape in drawn}):
        caption = caption_of(classes[label])
        width, height = round(canvas.textlength(caption, font)) + 2 * _GAP, font.size + _GAP
        if left and left + width > picture.width:
            left, top = 0, top + height
        canvas.rectangle((left, top, left + width, top + height), fill=colour_of(label))
        canvas.text((left + _GAP, top), caption, "black", font)
        left += width
    return picture
