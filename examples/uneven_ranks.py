"""Train a dual encoder for retrieval, with no rank ever a batch short.

    torchrun --nproc-per-node=2 examples/uneven_ranks.py FOLDER

The data comes from a Hugging Face builder. Questions and documents are tokenised once, when they
are converted, and `Pad` pads each on its own. The encoder learns to score a question's answer above
its wrong documents, and above the answers to the other questions on all ranks.

The ranks gather those answers at each step, so their batches must be equally large. Training
therefore drops the last few rows. Validation keeps them all, and leaves filler out of the score.
"""

import random
import sys
import uuid

import datasets
import torch
import torch.distributed as dist
from transformers import BertConfig, BertModel

import shardfmt

TOKENIZER = "google-bert/bert-base-uncased"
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
    def __init__(self):
        super().__init__()
        config = BertConfig(
            hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
        )
        self.bert = BertModel(config, add_pooling_layer=False)

    def embed(self, ids, mask):
        states = self.bert(ids, attention_mask=mask).last_hidden_state * mask[..., None]
        return torch.nn.functional.normalize(states.sum(1))

    def forward(self, batch):
        """The questions' vectors, their answers' vectors, and the scores of their own documents."""
        questions = self.embed(batch["question_input_ids"], batch["question_attention_mask"])
        # These have the shape (questions, documents, tokens).
        ids, mask = batch["documents_input_ids"], batch["documents_attention_mask"]
        documents = self.embed(ids.flatten(0, 1), mask.flatten(0, 1)).unflatten(0, ids.shape[:2])
        scores = torch.einsum("qv,qdv->qd", questions, documents)
        # A question with fewer documents than the others has padding in their place.
        return questions, documents[:, 0], scores.masked_fill(~batch["documents_mask"], -torch.inf)


def train(encoder, optimizer, loader):
    steps = 0
    for batch in loader:
        questions, answers, own_scores = encoder(batch)
        everyones = [torch.empty_like(answers) for _ in range(dist.get_world_size())]
        dist.all_gather(everyones, answers.detach())
        everyones[dist.get_rank()] = answers  # Only this rank's have gradients.
        scores = torch.cat([questions @ torch.cat(everyones).T, own_scores[:, 1:]], dim=1)
        ours = dist.get_rank() * len(questions) + torch.arange(len(questions))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(20 * scores, ours).backward()
        optimizer.step()
        steps += 1
    return steps


@torch.no_grad()
def validate(encoder, loader):
    """How many questions rank their own answer first, and how many there are."""
    totals = torch.zeros(2, dtype=torch.int64)
    for batch in loader:
        _, _, scores = encoder(batch)
        real = shardfmt.real_mask(batch)
        totals += torch.stack([(scores[real].argmax(1) == 0).sum(), real.sum()])
    dist.all_reduce(totals)
    return totals.tolist()


def main(out):
    # Every rank makes this call, and they share the work. The builder's "id" differs from run to
    # run, so `id_fields` makes each sample's id from its texts alone.
    fields = ["question", "documents"]
    shardfmt.convert(
        Questions(), out, tokenizer=TOKENIZER, text_field=fields, id_fields=fields, workers=1
    )
    dist.init_process_group("gloo")
    layout = shardfmt.Pad(
        max_length={"question": 32, "documents": 128}, overlong="truncate", with_index=True
    )
    pairs = shardfmt.StreamingDataset(
        out, split="train", batch_size=4, layout=layout, shuffle=True, tail="drop"
    )
    held_out = shardfmt.StreamingDataset(out, split="validation", batch_size=4, layout=layout)
    training = shardfmt.StreamingDataLoader(pairs)
    validation = shardfmt.StreamingDataLoader(held_out)

    torch.manual_seed(0)
    encoder = torch.nn.parallel.DistributedDataParallel(Encoder())
    optimizer = torch.optim.Adam(encoder.parameters(), lr=0.005)
    for epoch in range(2):
        steps = train(encoder.train(), optimizer, training)
        right, asked = validate(encoder.module.eval(), validation)
        line = f"rank {dist.get_rank()}, epoch {epoch}: {steps} steps, {right} of {asked} right\n"
        print(line, end="", flush=True)  # In one write, so that the ranks' lines do not mix.


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    dist.destroy_process_group()
