"""Embed passages anew in the middle of training, with no rank ever holding them all.

    shardfmt convert examples/sample.jsonl --out passages
    torchrun --nproc-per-node=2 examples/embedding_refresh.py passages vectors

Each rank embeds its slice and writes it as a part. All then open the new version, load a slice of
it each, and search together. Rank 0 checks the result against a search of its own.
"""

import sys

import torch
import torch.distributed as dist
from transformers import AutoModel, AutoTokenizer

import shardfmt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERIES = ["Why does the sea rise?", "How should I fill a bag?", "Rowing in time"]
TOP = 5


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)

    def forward(self, texts: list[str]) -> torch.Tensor:
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=48, return_tensors="pt"
        )
        states = self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))


@torch.no_grad()
def refresh(
    encoder: Encoder, passages: shardfmt.Dataset, out: str, version: str
) -> shardfmt.Dataset:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # One lane a rank gives each a contiguous slice, so the vectors keep the passages' order.
    ours = shardfmt.StreamingDataset(passages, batch_size=8, lanes=ranks)
    with shardfmt.Writer(out, version=version, part=rank, parts=ranks) as writer:
        for batch in shardfmt.StreamingDataLoader(ours):
            real = int((batch["__index__"] >= 0).sum())  # Filler comes last.
            vectors = encoder(batch["text"]).half()
            writer.write_batch({"__id__": batch["__id__"][:real], "vector": vectors[:real]})
    return shardfmt.open(out, version=version, timeout=600)


def search(vectors: shardfmt.Dataset, queries: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """For each query, the scores and positions of the best passages in one slice."""
    ours, positions = (
        torch.from_numpy(vectors.column(name, rank=rank, world_size=ranks))
        for name in ("vector", "__index__")
    )
    scores, best = (queries.double() @ ours.double().T).topk(TOP)
    return torch.stack([scores, positions[best].double()])


def search_together(vectors: shardfmt.Dataset, queries: torch.Tensor) -> torch.Tensor:
    ours = search(vectors, queries, dist.get_rank(), dist.get_world_size())
    everyones = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, ours)
    scores, positions = torch.cat(everyones, dim=2)
    return positions.gather(1, scores.topk(TOP).indices).long()


def main(source: str, out: str) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)  # For dropout.
    passages, encoder = shardfmt.open(source), Encoder()
    trained = torch.nn.parallel.DistributedDataParallel(encoder)
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.01)
    pairs = shardfmt.StreamingDataset(passages, batch_size=4, shuffle=True, tail="drop")
    pairs.check_ranks()

    for step, batch in enumerate(shardfmt.StreamingDataLoader(pairs), 1):
        titles, texts = trained.train()(batch["title"] + batch["text"]).chunk(2)
        loss = torch.nn.functional.cross_entropy(20 * titles @ texts.T, torch.arange(len(titles)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 2:
            continue
        vectors = refresh(encoder.eval(), passages, out, f"step-{step}")
        queries = encoder(QUERIES).detach()
        found = search_together(vectors, queries)
        if dist.get_rank() == 0:
            if not torch.equal(found, search(vectors, queries, 0, 1)[1].long()):
                sys.exit("The search across ranks differs from a search in one process.")
            best = [passages[int(position)]["title"] for position in found[:, 0]]
            print(f"{vectors.version}: both searches agree. Best: {best}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    dist.destroy_process_group()
