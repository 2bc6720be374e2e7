"""Classify clips of audio, in batches that hold at most 20 seconds, counting their padding.

    torchrun --nproc-per-node=2 examples/audio_by_duration.py FOLDER

It trains on the 16-bit mono WAV files in FOLDER/clips, which has a subfolder for each class. If
there is no such folder, it makes one with tones. A batch holds many short clips or a few long ones,
and yet all ranks take equally many steps.
"""

import io
import sys
import wave
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

import shardfmt

RATE, FRAME = 8000, 64
PITCHES = {"low": 500, "middle": 1500, "high": 3000}


def record(folder):
    """Write noisy tones of 0.2 to 4 seconds."""
    random = np.random.default_rng(0)
    for name, pitch in PITCHES.items():
        (folder / name).mkdir(parents=True)
        for number in range(60):
            times = np.arange(int(random.uniform(0.2, 4) * RATE)) / RATE
            sound = np.sin(2 * np.pi * pitch * times) + random.normal(0, 0.5, len(times))
            with wave.open(str(folder / name / f"{number}.wav"), "wb") as file:
                file.setparams((1, 2, RATE, 0, "NONE", ""))
                file.writeframes((sound * 5000).astype("<i2").tobytes())


def decode(sample):
    """Turn a clip into the spectra of its frames. This runs in the workers."""
    with wave.open(io.BytesIO(sample["audio"]["bytes"])) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    frames = torch.tensor(sound, dtype=torch.float32).unfold(0, FRAME, FRAME)
    return sample | {"audio": torch.fft.rfft(frames).abs()}


def collate(samples):
    """Pad the clips to the longest. `real_mask` finds filler by `__index__`, so that is kept."""
    return {
        "spectra": pad_sequence([sample["audio"] for sample in samples], batch_first=True),
        "frames": torch.tensor([len(sample["audio"]) for sample in samples]),
        "labels": torch.tensor([sample["label"] for sample in samples]),
        "__index__": [sample["__index__"] for sample in samples],
    }


def main(work):
    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not (work / "clips").exists():
        record(work / "clips")
    dist.barrier()
    clips = shardfmt.convert(work / "clips", work / "data")

    budget = shardfmt.Budget(20, column="duration")  # convert has read each clip's duration.
    dataset = shardfmt.StreamingDataset(clips, batch_size=budget, shuffle=True, transform=decode)
    loader = shardfmt.StreamingDataLoader(dataset, num_workers=1, collate_fn=collate)
    classes = int(clips.column("label").max()) + 1
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(FRAME // 2 + 1, classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for epoch in range(2):
        rows, right = [], 0
        for batch in loader:
            scores = model(batch["spectra"].sum(1) / batch["frames"][:, None])
            losses = torch.nn.functional.cross_entropy(scores, batch["labels"], reduction="none")
            # The loss leaves filler out, and weighs all clips alike, whatever their batch's size.
            real = shardfmt.real_mask(batch)
            shardfmt.masked_loss(losses, real, label_count=shardfmt.global_count(real)).backward()
            optimizer.step()
            optimizer.zero_grad()
            rows.append(int(real.sum()))
            right += int((scores.argmax(1) == batch["labels"])[real].sum())
        line = (
            f"rank {dist.get_rank()}, epoch {epoch}: {len(rows)} steps of {min(rows)} to "
            f"{max(rows)} clips, {right} of {sum(rows)} right\n"
        )
        print(line, end="", flush=True)  # In one write, so that the ranks' lines do not mix.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    dist.destroy_process_group()
