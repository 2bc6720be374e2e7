"""Trains a tiny model for two epochs under torchrun, and records what each rank saw."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import shardfmt


def main(data, out):
    layout = shardfmt.Pack(64, with_index=True)
    # Made before the process group, as trainers do.
    dataset = shardfmt.StreamingDataset(
        data, batch_size=4, layout=layout, shuffle=True, window_size=9000
    )
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    del os.environ["RANK"], os.environ["WORLD_SIZE"]  # Only the process group knows the rank now.
    dataset.check_ranks()
    for name, odd in [
        ("seed", {"seed": dist.get_rank() // 2}),
        ("rank", {"rank": 0, "world_size": 3}),
    ]:
        try:
            shardfmt.StreamingDataset(data, batch_size=4, shuffle=True, **odd).check_ranks()
        except shardfmt.UsageError as error:
            Path(out, f"{name}-{dist.get_rank()}.txt").write_text(str(error).splitlines()[1])
    if dist.get_rank() == 0:
        options = {"multiprocessing_context": "spawn", "persistent_workers": True}
        loader = torch.utils.data.DataLoader(dataset, batch_size=4, num_workers=2, **options)
    else:
        loader = shardfmt.StreamingDataLoader(dataset, num_workers=2)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(16, 16), torch.nn.Linear(16, 16))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    epochs = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        tokens, losses = [], []
        for batch in loader:
            labels = torch.where(batch["labels"] < 0, -100, batch["labels"] % 16)
            loss = shardfmt.lm_loss(model(batch["input_ids"] % 16), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tokens += batch["input_ids"][batch["__index__"] >= 0].tolist()
            losses.append(loss.item())
        epochs.append({"len": len(loader), "tokens": tokens, "losses": losses})
    weights = [weight.tolist() for weight in model.parameters()]
    Path(out, f"{dist.get_rank()}.json").write_text(
        json.dumps({"epochs": epochs, "weights": weights})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    dist.destroy_process_group()
