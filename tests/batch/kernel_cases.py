"""Random work for the kernel, whole and damaged, and what it must give.

Run as a program with the path of a built kernel, it tries that one on them all.
"""

import importlib.util
import sys

import numpy as np

from shardfmt.batch import kernel

TYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"]


def draw(seed):
    """The arguments of `kernel.tensors`, and its values worked out one at a time."""
    random = np.random.default_rng(seed)
    arrays = [
        random.integers(-(2**40), 2**40, random.integers(0, 90)).astype(random.choice(TYPES))
        for _ in range(3)
    ]
    origins = (*arrays, int(random.choice([0, -100, 70_000])), kernel.COUNT)
    first = random.choice([None, -100])
    segments, shapes, expected = [], [], []
    for _ in range(random.integers(1, 4)):
        values = []
        for number in random.integers(0, len(origins), random.integers(1, 12)).tolist():
            origin = origins[number]
            if isinstance(origin, np.ndarray):
                start, stop = sorted(random.integers(0, len(origin) + 1, 2).tolist())
                part = list(map(int, origin[start:stop]))
            else:
                start, stop = 0, int(random.integers(0, 300))
                part = list(range(stop)) if origin is kernel.COUNT else [origin] * stop
            segments.append([number, start, stop - start])
            values += [first, *part[1:]] if part and first is not None else part
        segments.append([3, 0, 1])  # No batch is empty.
        expected.append([*values, origins[3] if first is None else first])
        shapes.append((1, len(values) + 1))
    dtype = np.dtype(np.int64) if seed % 2 else kernel.narrowest(origins, 300, first or 0)
    return (origins, np.array(segments), shapes, dtype, first), expected


def damaged(seed):
    """The same arguments, with one offset, length or origin that is out of bounds."""
    (origins, segments, *rest), _ = draw(seed)
    random = np.random.default_rng(seed)
    segment, fault = segments[random.integers(len(segments))], seed % 7
    far = int(random.choice([1, 2, 64, 2**31, 2**62, 2**63 - 1000]))
    if fault == 0:
        segment[0] = random.choice([-far, len(origins) - 1 + far])
    elif fault == 1:
        segment[2] = -far
    elif fault == 2:
        segment[2] = 5000 + min(far, 2**62)
    elif fault == 3:
        segments = segments[:-1]
    else:
        segment[0] = number = fault - 4
        segment[1] = random.choice([-far, len(origins[number]) - segment[2] + far])
    return origins, segments, *rest


def check_whole(seed):
    arguments, expected = draw(seed)
    found = list(kernel.tensors(*arguments))
    assert [each[0].tolist() for each in found] == expected, seed
    assert {each.dtype for each in found} == {arguments[3]}


def check_damaged(seed):
    try:
        list(kernel.tensors(*damaged(seed)))
    except IndexError:
        return
    raise AssertionError(f"The damage of seed {seed} went unnoticed.")


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_kernel", sys.argv[1])
    kernel.compiled = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernel.compiled)
    for seed in range(700):
        check_whole(seed)
        check_damaged(seed)
    print("All refused.")
