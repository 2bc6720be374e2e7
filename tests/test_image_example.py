import re

import numpy as np
from PIL import Image

from tests.models.launch import forked_torchrun
from tests.support import ROOT

COLOURS = {"grass": (40, 160, 40), "sky": (90, 140, 230), "snow": (220, 220, 220)}


def test_two_ranks_learn_from_sorted_jpegs_of_which_one_is_cut_short(tmp_path):
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(25):
            pixels = random.normal(colour, 30, (*random.integers(100, 300, 2), 3)).clip(0, 255)
            image = Image.fromarray(pixels.astype(np.uint8))
            image.convert("CMYK" if number == 3 else "RGB").save(folder / f"{number:02}.jpg")
    damaged = tmp_path / "photos/sky/07.jpg"
    damaged.write_bytes(damaged.read_bytes()[:2000])

    example = ROOT / "examples/image_folder.py"
    result = forked_torchrun(2, example, tmp_path / "photos", tmp_path / "data")
    right = re.findall(r"Epoch \d: (\d+) of 74 images right in 5 steps", result.stdout)
    assert len(right) == 4 and int(right[-1]) > 66
    named = re.findall(r"sample 32 of .* \('sky/07\.jpg'\), so its row is filler", result.stderr)
    assert len(named) == 4
