import io
import random
import wave
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from shardfmt import Pack, StreamingDataset
from tests.support import loader, plain, write, write_tokens

pytestmark = pytest.mark.usefixtures("no_leaked_threads")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), [4] * 24, shard_size=500)


def draws():
    return [torch.rand(1).item(), np.random.rand(), random.random()]


def noisy(row):
    return {"first": int(row["input_ids"][0]), "noise": np.array(draws())}


def noise_by_row(batches):
    return {
        first: noise
        for batch in plain(list(batches))
        for first, noise in zip(batch["first"], batch["noise"], strict=True)
    }


def decode(sample):
    with wave.open(io.BytesIO(sample["audio"]["bytes"])) as sound:
        signal = np.frombuffer(sound.readframes(sound.getnframes()), "<i2")
    pixels = np.array(Image.open(io.BytesIO(sample["image"])))
    return {"pixels": pixels, "signal": signal, "index": sample["__index__"]}


@pytest.mark.parametrize("workers", [0, 2])
def test_png_and_wav_bytes_are_decoded_by_a_transform(tmp_path, workers):
    generator, records = np.random.default_rng(0), []
    pixels = generator.integers(0, 256, (9, 64, 48, 3), np.uint8)
    signals = generator.integers(-(2**15), 2**15, (9, 8000), np.int16)
    for picture, signal in zip(pixels, signals, strict=True):
        image, audio = io.BytesIO(), io.BytesIO()
        Image.fromarray(picture).save(image, "PNG")
        with wave.open(audio, "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(signal.tobytes())
        records.append({"image": image.getvalue(), "audio": {"bytes": audio.getvalue()}})
    options = {"batch_size": 4, "shuffle": True, "transform": decode, "num_workers": workers}
    batches = list(loader(write(tmp_path, records), **options))
    found = {key: torch.cat([batch[key] for batch in batches]).numpy() for key in batches[0]}
    order = found["index"].argsort()
    assert np.array_equal(found["pixels"][order], pixels)
    assert np.array_equal(found["signal"][order], signals)
    view = StreamingDataset(tmp_path, batch_size=4, transform=decode).as_map()
    assert np.array_equal([row["pixels"] for row in view.__getitems__([7, 2])], pixels[[7, 2]])


@pytest.mark.parametrize("layout", [None, Pack(8)])
def test_seeded_noise_depends_only_on_the_seed_the_epoch_and_the_row(data, layout):
    options = {"layout": layout, "shuffle": True, "transform": noisy, "seed_transform": True}
    batches = loader(data, batch_size=4, **options)
    first, second = noise_by_row(batches), noise_by_row(batches)
    other_seed = noise_by_row(loader(data, batch_size=4, seed=1, **options))
    numbers = [x for each in (first, second, other_seed) for noise in each.values() for x in noise]
    assert len(set(numbers)) == len(numbers) == 9 * len(first)

    assert noise_by_row(loader(data, batch_size=2, num_workers=2, **options)) == first
    ranks = [loader(data, batch_size=2, rank=rank, world_size=3, **options) for rank in range(3)]
    assert noise_by_row(batch for rank in ranks for batch in rank) == first
    dataset = StreamingDataset(data, batch_size=4, **options)
    assert noise_by_row(DataLoader(dataset, batch_size=4)) == first
    assert noise_by_row(DataLoader(dataset.as_map(), batch_size=3, shuffle=True)) == first

    stopped, resumed = (loader(data, batch_size=4, **options) for _ in range(2))
    stopped.set_epoch(1)
    before = noise_by_row(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert before | noise_by_row(resumed) == second


def test_a_samples_noise_does_not_depend_on_the_shuffle(data):
    options = {"batch_size": 4, "seed": 3, "transform": noisy, "seed_transform": True}
    assert noise_by_row(loader(data, **options)) == noise_by_row(
        loader(data, shuffle=True, **options)
    )


def noisy_batch(rows):
    return draws()


def test_a_collate_fn_is_seeded_too(data):
    options = {"batch_size": 4, "seed_transform": True, "collate_fn": noisy_batch}
    batches = list(loader(data, **options))
    assert batches == list(loader(data, num_workers=2, **options))
    assert len({tuple(batch) for batch in batches}) == 6


@pytest.mark.parametrize("seeded", [True, False])
def test_only_unseeded_transforms_draw_from_the_loops_generators(data, seeded):
    def after(batches):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        list(batches)
        return draws()

    batches = loader(data, batch_size=4, transform=noisy, seed_transform=seeded)
    assert [a == b for a, b in zip(after(batches), after([]), strict=True)] == [seeded] * 3
