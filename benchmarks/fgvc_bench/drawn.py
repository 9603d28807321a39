"""A drawn data set of look-alike birds: one outline, told apart by two small marks."""

from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fgvc.bundle.probes import probe_images

_CAPS = {"Red-capped": (205, 40, 40), "Blue-capped": (45, 80, 205), "Gold-capped": (240, 200, 40)}
_WINGS = ("barwing", "spotwing")
SPECIES = {f"{cap} {wing}": (cap, wing) for wing, cap in product(_WINGS, _CAPS)}

_WIDTH, _HEIGHT = 320, 240


def draw_birds(root: Path, train: int, test: int, classes: int = len(SPECIES)) -> None:
    """Write `train` and `test` photos of each class, in class folders below train/ and test/."""
    random = np.random.default_rng(0)
    for (split, count), species in product(
        (("train", train), ("test", test)), list(SPECIES)[:classes]
    ):
        folder = root / split / species
        for number in range(count):
            folder.mkdir(parents=True, exist_ok=True)
            _photo(species, random).save(folder / f"{number:03d}.jpg", quality=90)


def _photo(species: str, random: np.random.Generator) -> Image.Image:
    scene = Image.fromarray(probe_images(1, _WIDTH, _HEIGHT, int(random.integers(2**31)))[0])
    scene = Image.blend(scene, Image.new("RGB", scene.size, (120, 160, 120)), 0.6)
    side = int(random.integers(170, 220))
    bird = _bird(species, random).rotate(random.uniform(-20, 20), Image.Resampling.BILINEAR)
    bird = bird.resize((side, side))
    if random.random() < 0.5:
        bird = bird.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    across, down = random.integers(-18, 19, size=2).tolist()
    scene.paste(bird, ((_WIDTH - side) // 2 + across, (_HEIGHT - side) // 2 + down), bird)
    return scene


def _bird(species: str, random: np.random.Generator) -> Image.Image:
    cap, wing = SPECIES[species]
    plumage = np.array([150, 115, 80]) + random.integers(-30, 30) + random.integers(-10, 10, size=3)
    body, dark = tuple(plumage.tolist()), tuple((plumage // 2).tolist())
    bird = Image.new("RGBA", (256, 256))
    pen = ImageDraw.Draw(bird)
    for x in 112, 138:
        pen.line([(x, 180), (x, 222), (x + 12, 226)], "#403020", 4)
    pen.polygon([(70, 125), (8, 150), (14, 172), (75, 165)], dark)
    pen.ellipse([50, 92, 196, 192], body)
    pen.polygon([(208, 80), (244, 92), (208, 100)], "#303030")
    pen.ellipse([148, 52, 216, 120], body)
    pen.chord([148, 52, 216, 120], 190, 350, _CAPS[cap])
    pen.ellipse([192, 83, 201, 92], "black")
    pen.ellipse([66, 108, 166, 174], dark)
    for x in 90, 114, 138:
        if wing == "barwing":
            pen.line([(x + 4, 117), (x - 2, 165)], "white", 8)
        else:
            for y in 129, 153:
                pen.circle((x, y), 6, "white")
    return bird
