"""JPEGs of the size of ImageNet's, and the one function by which all contenders decode them."""

import functools
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_SIZE, _CROP, _DISTINCT = (500, 375), 224, 64


def jpeg(number: int) -> bytes:
    """The number after the picture's end makes each file differ, and decoders ignore it."""
    return _picture(number % _DISTINCT) + number.to_bytes(8, "little")


def decoded(data: bytes) -> NDArray[np.uint8]:
    """The middle of a picture. It is not resized, so that the loaders' own costs weigh more."""
    left, top = ((side - _CROP) // 2 for side in _SIZE)
    return np.array(Image.open(io.BytesIO(data)).crop((left, top, left + _CROP, top + _CROP)))


@functools.cache
def _picture(seed: int) -> bytes:
    """Smooth patches of colour under grain, which take about 100 KB, as photographs do."""
    random, file = np.random.RandomState(seed), io.BytesIO()
    patches = Image.fromarray(random.randint(32, 224, (24, 32, 3), np.uint8)).resize(_SIZE)
    grain = random.randint(-24, 25, (*_SIZE[::-1], 1))
    Image.fromarray((patches + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()
