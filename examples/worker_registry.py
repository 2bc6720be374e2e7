"""Load batches in spawned workers, with a collator that was chosen from a registry.

    shardfmt convert examples/sample.jsonl --out passages
    torchrun --nproc-per-node=2 examples/worker_registry.py passages

A spawned worker imports this file anew and never runs `main`, so its registry stays empty. It needs
none: the dataset and the collator are plain objects, and reach it whole.
"""

import json
import sys

import torch
import torch.distributed as dist
from tokenizers import Tokenizer

import shardfmt

COLLATORS = {}


class Tokenise:
    def __init__(self, name):
        self.tokenizer = Tokenizer.from_pretrained(name)
        self.tokenizer.enable_padding()

    def __call__(self, samples):
        encoded = self.tokenizer.encode_batch([sample["text"] for sample in samples])
        batch = {
            "input_ids": torch.tensor([each.ids for each in encoded]),
            "__index__": torch.tensor([sample["__index__"] for sample in samples]),
            "registered": len(COLLATORS),
        }
        trained = torch.tensor([each.attention_mask for each in encoded]).bool()
        trained &= shardfmt.real_mask(batch)[:, None]
        return batch | {"labels": batch["input_ids"].where(trained, -100)}


def main(source):
    dist.init_process_group("gloo")
    COLLATORS["bert"] = Tokenise("google-bert/bert-base-uncased")
    loader = shardfmt.StreamingDataLoader(
        shardfmt.StreamingDataset(source, batch_size=4, shuffle=True),
        collate_fn=COLLATORS["bert"],
        num_workers=2,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )

    torch.manual_seed(0)
    words = COLLATORS["bert"].tokenizer.get_vocab_size()
    bigrams = torch.nn.Sequential(torch.nn.Embedding(words, 8), torch.nn.Linear(8, words))
    model = torch.nn.parallel.DistributedDataParallel(bigrams)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for epoch in range(2):
        report = {"rank": dist.get_rank(), "epoch": epoch, "samples": [], "losses": []}
        for batch in loader:
            count = shardfmt.global_count(batch["labels"])
            loss = shardfmt.lm_loss(model(batch["input_ids"]), batch["labels"], label_count=count)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            report["samples"] += batch["__index__"][shardfmt.real_mask(batch)].tolist()
            report["losses"].append(round(loss.item(), 2))
            report["registered in the worker"] = batch["registered"]
        print(f"{json.dumps(report)}\n", end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    dist.destroy_process_group()
