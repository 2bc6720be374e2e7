"""Random work for the kernel, whole and damaged, and what it must give.

Run as a program with the path of a built kernel, it tries that one on them all.
"""

import importlib.util
import sys
from pathlib import Path

import numpy as np

from shardfmt.batch import kernel
from shardfmt.plan import packing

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
    table = np.pad(segments, [(0, 0), (0, seed % 3)], constant_values=-1)
    return (origins, table, shapes, dtype, first), expected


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


def check_best_fit(seed):
    """The compiled moves are Python's, and numbers that make no sense are refused."""
    random = np.random.default_rng(seed)
    width = int(random.choice([1, 2, 9, 70, 3000]))
    lengths = random.integers(1, random.integers(1, width + 1) + 1, random.choice([0, 1, 50, 5000]))
    arguments = np.bincount(lengths), width, [None, 1, 2, 5][seed % 4]
    ours, compiled = packing.best_fit(*arguments), packing.compiled
    packing.compiled = None
    try:
        expected = packing.best_fit(*arguments)
    finally:
        packing.compiled = compiled
    assert (ours.rows, ours.moves.tolist()) == (expected.rows, expected.moves.tolist())

    bad = [(0, 1), (-1, 1), (width + 1, 1), (1, -1), (1, 2**63 - 1)][seed % 5]
    try:
        compiled.moves(np.array([(1, 3), bad], np.int64).tobytes(), width, width, 1)
    except ValueError:
        return
    raise AssertionError(f"{bad} went unnoticed.")


def loaded(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    kernel.compiled, packing.compiled = map(loaded, sys.argv[1:])
    for seed in range(700):
        check_whole(seed)
        check_damaged(seed)
    for seed in range(100):
        check_best_fit(seed)
    print("All refused.")
