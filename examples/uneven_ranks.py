"""Train a dual encoder on a Hugging Face builder, with no rank ever a batch short.

    torchrun --nproc-per-node=2 uneven_ranks.py questions

In-batch negatives are gathered from all ranks, so one rank with a batch more would wait for ever.
Training drops the rows that make no whole global batch. Validation keeps them all, and leaves
filler out of the score.
"""

import random
import sys
import uuid

import datasets
import torch
import torch.distributed as dist
from transformers import AutoTokenizer, BertConfig, BertModel

import shardfmt

ANIMALS = ["cow", "dog", "cat", "duck", "lion", "snake", "wolf", "bee", "pig", "mouse", "crow"]
HOMES = ["barn", "yard", "sofa", "pond", "plain", "grass", "forest", "hive", "mud", "attic", "tree"]


class Questions(datasets.GeneratorBasedBuilder):
    """Each question has a list of documents, of which the first answers it."""

    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"id": text, "question": text, "documents": [text]})
        return datasets.DatasetInfo(features=features)

    def _split_generators(self, dl_manager):
        numbers = {"train": range(203), "validation": range(203, 234)}
        return [datasets.SplitGenerator(name, {"numbers": held}) for name, held in numbers.items()]

    def _generate_examples(self, numbers):
        for number in numbers:
            draw = random.Random(number)
            places = draw.sample(range(len(HOMES)), draw.randint(2, 5))
            record = {
                "id": f"{number}-{uuid.uuid4().hex[:6]}",
                "question": f"Where does {ANIMALS[places[0]]} {number} live?",
                "documents": [f"It lives in the {HOMES[place]}." for place in places],
            }
            yield number, record


class Encoder(torch.nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        config = BertConfig(
            vocab_size=vocabulary,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
        )
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, tokens):
        states = self.bert(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))


class Collate:
    """Tokenises a batch's questions and then their documents, or only each one's first."""

    def __init__(self, tokenizer, most=None):
        self.tokenizer, self.most = tokenizer, most

    def __call__(self, samples):
        documents = [sample["documents"][: self.most] for sample in samples]
        texts = [sample["question"] for sample in samples] + [d for ds in documents for d in ds]
        return {
            "tokens": dict(self.tokenizer(texts, padding=True, return_tensors="pt")),
            "sizes": [len(samples), *map(len, documents)],
            "__index__": [sample["__index__"] for sample in samples],
        }


def train(encoder, optimizer, loader):
    steps = 0
    for batch in loader:
        questions, answers = encoder(batch["tokens"]).chunk(2)
        everyones = [torch.empty_like(answers) for _ in range(dist.get_world_size())]
        dist.all_gather(everyones, answers.detach())
        everyones[dist.get_rank()] = answers  # Only this rank's have gradients.
        scores = 20 * questions @ torch.cat(everyones).T
        ours = dist.get_rank() * len(questions) + torch.arange(len(questions))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, ours).backward()
        optimizer.step()
        steps += 1
    return steps


@torch.no_grad()
def validate(encoder, loader):
    """How many questions rank their own answer first, and how many there are."""
    totals = torch.zeros(2, dtype=torch.int64)
    for batch in loader:
        questions, *documents = encoder(batch["tokens"]).split(batch["sizes"])
        best = torch.stack([(d @ q).argmax() for q, d in zip(questions, documents, strict=True)])
        real = shardfmt.real_mask(batch)
        totals += torch.stack([(best[real] == 0).sum(), real.sum()])
    dist.all_reduce(totals)
    return totals.tolist()


def main(out):
    # Every rank makes this call, and they share the work. Ids leave out the random suffix.
    shardfmt.convert(Questions(), out, id_fields=["question", "documents"], workers=1)
    dist.init_process_group("gloo")
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    pairs = shardfmt.StreamingDataset(out, split="train", batch_size=4, shuffle=True, tail="drop")
    held_out = shardfmt.StreamingDataset(out, split="validation", batch_size=4)
    training = shardfmt.StreamingDataLoader(pairs, collate_fn=Collate(tokenizer, most=1))
    validation = shardfmt.StreamingDataLoader(held_out, collate_fn=Collate(tokenizer))

    torch.manual_seed(0)
    encoder = torch.nn.parallel.DistributedDataParallel(Encoder(len(tokenizer)))
    optimizer = torch.optim.Adam(encoder.parameters(), lr=0.005)
    for epoch in range(2):
        steps = train(encoder.train(), optimizer, training)
        right, asked = validate(encoder.module.eval(), validation)
        line = f"rank {dist.get_rank()}, epoch {epoch}: {steps} steps, {right} of {asked} right\n"
        print(line, end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    dist.destroy_process_group()
