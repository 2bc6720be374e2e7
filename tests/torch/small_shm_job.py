"""Streams images with a small /dev/shm, then with a full one, and exits with a stopped worker."""

import copy
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import shardfmt


def image(side, row):
    return {"pixels": torch.full((3, side, side), float(row["n"]))}


def images(side, **options):
    dataset = shardfmt.StreamingDataset(
        sys.argv[1], batch_size=8, transform=lambda row: image(side, row)
    )
    if options:
        options["multiprocessing_context"] = "fork"
    return shardfmt.StreamingDataLoader(dataset, **options)


def numbers(batches):
    return [n for batch in batches for n in batch["pixels"][:, 2, -1, -1].tolist()]


def stop_self(row):
    if row["n"] == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    return row


everything = list(range(24))
for side in (224, 512):  # Batches of 5 and 25 MB.
    assert numbers(images(side, num_workers=2)) == everything
# In a worker, torch's own collator stacks in /dev/shm.
with pytest.raises(shardfmt.UsageError, match="--shm-size"):
    numbers(images(512, num_workers=1, collate_fn=torch.utils.data.default_collate))

running = images(224, num_workers=2, persistent_workers=True)
assert numbers(running) == everything
time.sleep(0.2)  # The failed workers' threads let go of their semaphores.
Path("/dev/shm/filling").write_bytes(bytes(shutil.disk_usage("/dev/shm").free))
assert numbers(running) == everything
alone = images(8)
assert numbers(alone) == numbers(copy.deepcopy(alone)) == everything
assert len(list(alone.dataset.as_map())) == len(list(alone.dataset)) == 24
with pytest.raises(shardfmt.UsageError, match="--shm-size"):
    numbers(images(8, num_workers=2))
os.unlink("/dev/shm/filling")

stopping = shardfmt.StreamingDataset(sys.argv[1], batch_size=1, transform=stop_self)
held = iter(shardfmt.StreamingDataLoader(stopping, num_workers=2, multiprocessing_context="fork"))
next(held)
os.waitpid(-1, os.WUNTRACED)
print("done")
