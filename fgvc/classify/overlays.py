"""A photo with its heat map, its regions, any box and its answer drawn on it."""

import hashlib
import os
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageDraw, ImageFont

from fgvc._support.files import write_atomically
from fgvc.answers import Answer
from fgvc.images import decode
from fgvc.images.framing import Box, Frame

_LONGEST_SIDE = 900
_OPACITY = 0.7  # where the map is 1


def write_overlay(photo: Path, answer: Answer, box: Box | None, folder: Path) -> Path:
    picture = decode(photo, partial(Frame.whole, longest_side=_LONGEST_SIDE))
    image, scale = Image.fromarray(picture.pixels), picture.frame.width / picture.width
    if answer.heatmap:
        x1, y1, x2, y2 = (round(edge * scale) for edge in answer.heatmap.box)
        grid = Image.fromarray((255 * np.array(answer.heatmap.grid)).astype(np.uint8))
        heat = grid.resize((max(1, x2 - x1), max(1, y2 - y1)), Image.Resampling.BICUBIC)
        colours = cv2.applyColorMap(np.asarray(heat), cv2.COLORMAP_PLASMA)[..., ::-1]
        image.paste(Image.fromarray(colours), (x1, y1), heat.point(lambda v: _OPACITY * v))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(18)
    if box:
        pen.rectangle([edge * scale for edge in box.within(picture.bounds)], None, "white", 4)
    for region in answer.regions:
        colour = "magenta" if region.name == "zoom" else "cyan"
        pen.rectangle([edge * scale for edge in region.box], None, colour, 2)
    # The built-in font has no other scripts. The table has the label in any.
    label = answer.label if answer.label.isascii() else f"Class {answer.predictions[0].index}"
    caption = f"{'Unknown. Nearest: ' if answer.unknown else ''}{label}, {answer.probability:.0%}"
    pen.text((8, 6), caption, "white", font, stroke_width=2, stroke_fill="black")

    # Photos in different folders may share a name, and another model draws another overlay.
    content = simplejpeg.encode_jpeg(np.asarray(image), 88)
    mark = hashlib.sha256(os.fsencode(photo.absolute()) + content).hexdigest()[:12]
    path = folder / f"{photo.stem[:48]}-{mark}.jpg"
    if not os.path.lexists(path):  # It is this very overlay, though someone may have drawn on it.
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return path
