"""Accumulates a whole epoch under DDP, and prints how far that is from one process's gradients."""

import json
import sys

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, mse_loss

import shardfmt
from shardfmt import global_count, masked_loss, real_mask


def language(logits, batch, count):
    return shardfmt.lm_loss(logits, batch["labels"], label_count=count)


def regression(logits, batch, count):
    losses = mse_loss(logits[:, 0, 0], batch["label"].float(), reduction="none")
    return masked_loss(losses, real_mask(batch), label_count=count)


def gradient(losses):
    model.zero_grad()
    for loss in losses:
        loss.backward()
    return model.weight.grad.clone()


def errors(layout, loss, counted, expected):
    dataset = shardfmt.StreamingDataset(data, batch_size=1, layout=layout)
    step = list(shardfmt.StreamingDataLoader(dataset))
    count, expected = global_count(map(counted, step)), gradient([expected.mean()])
    found = {
        "weighted": gradient(loss(shared(b["input_ids"]), b, count) for b in step),
        "plain mean": gradient(loss(shared(b["input_ids"]), b, None) / len(step) for b in step),
    }
    return {name: float((each - expected).norm() / expected.norm()) for name, each in found.items()}


def next_tokens():
    return torch.cat([cross_entropy(model(s[:-1]), s[1:], reduction="none") for s in samples])


dist.init_process_group("gloo")
torch.manual_seed(0)
data, model = shardfmt.open(sys.argv[1]), torch.nn.Embedding(100, 100)
shared = torch.nn.parallel.DistributedDataParallel(model)
samples = [torch.tensor(sample["input_ids"]) for sample in data]
squares = (
    model(torch.stack([s[0] for s in samples]))[:, 0] - torch.tensor(data.column("label"))
) ** 2
padded = shardfmt.Pad(keys=["input_ids", "labels"], with_index=True)
results = {
    "packed": errors(shardfmt.Pack(16), language, lambda batch: batch["labels"], next_tokens()),
    "padded": errors(padded, language, lambda batch: batch["labels"], next_tokens()),
    "regression": errors(padded, regression, real_mask, squares),
}
if dist.get_rank() == 0:
    print(json.dumps(results))
dist.destroy_process_group()
