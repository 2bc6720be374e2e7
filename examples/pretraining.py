"""Pretrain a tiny model on a scheduled mix, and change its data in the middle of the run.

    torchrun --nproc-per-node=2 examples/pretraining.py run --phase 1
    torchrun --nproc-per-node=3 examples/pretraining.py run --phase 2

The first phase trains on three sources, and ends by listing the samples of the step with the
highest loss. The second goes on without those, with a fourth source and with longer rows. Either
resumes from the newest checkpoint if it is started again. To read what a step held:

    shardfmt trace run/step-40/loader.json run/data/* --exclude run/excluded.txt --step 25 --decode
"""

import argparse
import inspect
import json
import logging
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.functional import scaled_dot_product_attention

import shardfmt

STEPS = {1: 20, 2: 40}  # The step at which each phase ends.
ROW_LENGTH = {1: 128, 2: 256}
SAVE_EVERY = 10


def corpora(folder: Path) -> dict[str, shardfmt.Dataset]:
    """Stand-ins for real corpora. The ranks share the work, and a later run finds it done."""
    functions = inspect.getmembers(inspect, inspect.isfunction)
    sources = {
        "web": Path(__file__).with_name("sample.jsonl"),
        "books": pa.table({"text": [text[:600] for text in topics.values()]}),
        "code": pa.table({"text": [inspect.getsource(each)[:600] for _, each in functions]}),
        "maths": pa.table({"text": [f"{n} squared is {n * n}." for n in range(2000)]}),
    }
    return {
        name: shardfmt.convert(source, folder / name, tokenizer="bytes", workers=1)
        for name, source in sources.items()
    }


def recipe(run: Path, phase: int) -> shardfmt.Mix:
    """What a phase trains on. The weights are shares of the tokens."""
    data = corpora(run / "data")
    if phase == 1:
        web, books, code = data["web"], data["books"], data["code"]
        more_code = {web: 1, books: 1, code: 2}  # From the run's 5,000th token on.
        return shardfmt.Mix({web: 2, books: 2, code: 1}, by="tokens", schedule={5000: more_code})
    excluded = (run / "excluded.txt").read_text().split()
    web, books, code, maths = (each.exclude(excluded) for each in data.values())
    return shardfmt.Mix({web: 1, books: 3, code: 3, maths: 3}, by="tokens")


class Model(nn.Module):
    """One layer of attention over bytes."""

    def __init__(self, vocabulary: int = 258, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(max(ROW_LENGTH.values()), width)
        self.attention = nn.Linear(width, 3 * width)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        states = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        query, key, value = self.attention(states)[:, None].chunk(3, dim=-1)
        attended = scaled_dot_product_attention(query, key, value, batch["attention_mask"])
        return self.head(states + attended[:, 0])


def save(folder: Path, model, optimizer, loader, losses: list[float]) -> None:
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "data": loader.state_dict(), "losses": losses}
    dcp.save(state, checkpoint_id=folder)
    if dist.get_rank() == 0:  # For `shardfmt trace`, which reads JSON.
        (folder / "loader.json").write_text(json.dumps(state["data"]))


def resume(run: Path, model, optimizer, loader, allow_changes: bool) -> list[float]:
    """Load the newest whole checkpoint, if there is one. Returns the loss of each step so far."""
    steps = [int(each.parent.name.removeprefix("step-")) for each in run.glob("step-*/.metadata")]
    if not steps:
        return []
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "data": loader.state_dict(), "losses": []}
    dcp.load(state, checkpoint_id=run / f"step-{max(steps)}")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    loader.load_state_dict(state["data"], allow_changes=allow_changes)
    return state["losses"]


def train(run: Path, phase: int) -> None:
    layout = shardfmt.Pack(ROW_LENGTH[phase], strategy="concat", attention="causal_mask")
    dataset = shardfmt.StreamingDataset(
        recipe(run, phase), batch_size=2, layout=layout, shuffle=True, steps=STEPS[phase]
    )
    loader = shardfmt.StreamingDataLoader(dataset)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = resume(run, model, optimizer, loader, allow_changes=phase > 1)

    for batch in loader:  # Only the steps that are left.
        count = shardfmt.global_count(batch["labels"])  # So that all ranks' tokens weigh the same.
        loss = shardfmt.lm_loss(model(batch), batch["labels"], label_count=count)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
        if len(losses) % SAVE_EVERY == 0:
            save(run / f"step-{len(losses)}", model, optimizer, loader, losses)
            logging.info("%d of %d steps, loss %.2f", len(losses), len(loader), losses[-1])

    if phase == 1 and dist.get_rank() == 0:
        worst = max(range(SAVE_EVERY, len(losses)), key=losses.__getitem__)  # After the warm-up.
        ids = sorted({piece["id"] for piece in loader.samples_at(worst)})
        (run / "excluded.txt").write_text("\n".join(ids) + "\n")
        logging.info("Step %d had the highest loss. Its %d samples are excluded.", worst, len(ids))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="The folder for the data and the checkpoints.")
    parser.add_argument("--phase", type=int, choices=STEPS, default=1)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    # The loader logs what has changed since the checkpoint. Only rank 0 need print that.
    logging.basicConfig(level="INFO" if dist.get_rank() == 0 else "ERROR", format="%(message)s")
    train(arguments.run, arguments.phase)
    dist.destroy_process_group()
