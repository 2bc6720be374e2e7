"""Train a classifier on a folder of images that has a subfolder for each class.

    torchrun --nproc-per-node=2 examples/image_folder.py PHOTOS OUT

Such a folder is sorted by class, and may hold a file that cannot be decoded. The batches mix the
classes all the same, and a damaged file is named and passed over without leaving any rank waiting.
"""

import io
import sys

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageOps
from torch import nn

import shardfmt

SIZE, EPOCHS = 64, 4


def decode(sample):
    """Runs in the workers. The sample keeps its `__index__`, which marks filler."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(sample["image"]["bytes"])))
    image = ImageOps.fit(image.convert("RGB"), (SIZE, SIZE))
    if torch.rand(()) < 0.5:
        image = ImageOps.mirror(image)
    return sample | {"image": np.array(image)}


def main(photos, out):
    data = shardfmt.convert(photos, out)  # On every rank: they share the work.
    dataset = shardfmt.StreamingDataset(
        data, batch_size=8, shuffle=True, transform=decode, on_error="filler"
    )
    loader = shardfmt.StreamingDataLoader(dataset, num_workers=2)

    classes = int(data.column("label").max()) + 1
    torch.manual_seed(0)
    features = nn.Conv2d(3, 16, 5, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*features, nn.Linear(16, classes)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        counts = torch.zeros(2, dtype=torch.int64)
        for batch in loader:
            scores = model(batch["image"].permute(0, 3, 1, 2) / 127.5 - 1)
            losses = nn.functional.cross_entropy(scores, batch["label"], reduction="none")
            real = shardfmt.real_mask(batch)
            shardfmt.masked_loss(losses, real, label_count=shardfmt.global_count(real)).backward()
            optimizer.step()
            optimizer.zero_grad()
            counts += torch.stack([real & (scores.argmax(1) == batch["label"]), real]).sum(1)
        dist.all_reduce(counts)
        if dist.get_rank() == 0:
            print(f"Epoch {epoch}: {counts[0]} of {counts[1]} images right in {len(loader)} steps")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.destroy_process_group()
