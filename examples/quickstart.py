"""Convert a small sample, stream it packed on two ranks, and show that their counts agree.

Run it with `python quickstart.py`. It starts `torchrun` on itself.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import shardfmt


def prepare_and_launch() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = shardfmt.convert(Path(__file__).with_name("sample.jsonl"), folder, tokenizer="bytes")
        tokens = sum(len(sample["input_ids"]) for sample in data)
        print(f"Converted {len(data)} samples of {tokens} tokens.", flush=True)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command = [
            *torchrun,
            "--standalone",
            "--local-addr=127.0.0.1",
            __file__,
            folder,
            str(tokens),
        ]
        subprocess.run(command, check=True, env={"OMP_NUM_THREADS": "1", **os.environ})


def stream(folder: str, tokens: int) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    layout = shardfmt.Pack(256, with_index=True)
    dataset = shardfmt.StreamingDataset(folder, batch_size=2, layout=layout, shuffle=True)
    loader = shardfmt.StreamingDataLoader(dataset)

    counts = torch.zeros(dist.get_world_size(), 2, dtype=torch.int64)
    for batch in loader:  # A model would take input_ids, position_ids and labels here.
        counts[dist.get_rank()] += torch.tensor([1, (batch["__index__"] >= 0).sum()])
    dist.all_reduce(counts)  # Only for this report: reading needs no collective.

    if dist.get_rank() == 0:
        for rank, (batches, seen) in enumerate(counts.tolist()):
            print(f"Rank {rank}: {batches} batches, {seen} tokens.")
        if (counts[:, 0] != len(loader)).any() or counts[:, 1].sum() != tokens:
            sys.exit("The counts differ.")
        print(
            f"The counts agree: {len(loader)} batches a rank, and all {tokens} tokens between them."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        prepare_and_launch()
    else:
        stream(sys.argv[1], int(sys.argv[2]))
