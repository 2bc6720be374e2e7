from pathlib import Path

from shardfmt import Pack
from tests.support import loader, plain


def packed(source, **options):
    shared = {"batch_size": 8, "layout": Pack(256), "shuffle": True, "window_size": 40_000}
    return loader(source, **shared | options)


def epoch(source, **options):
    return plain(list(packed(source, **options)))


def cached_files(folder):
    return list(Path(folder).glob("*/*.range"))


def cached_bytes(folder):
    sizes = []
    for path in cached_files(folder):
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:
            continue
    return sum(sizes)
