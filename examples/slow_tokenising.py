"""Tokenise chats on all ranks at once, with no barrier, and train on them in curriculum order.

    torchrun --nproc-per-node=4 examples/slow_tokenising.py examples/curriculum.jsonl chats

The file runs from easy chats to hard ones, and the packed rows keep that order. Pairs of ranks get
the same batches, as they would under tensor or sequence parallelism.
"""

import json
import sys
from contextlib import nullcontext
from itertools import islice

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import shardfmt

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its end token is its pad token too.
SEQ_LEN = 96  # 65,536 for long chats.
ACCUMULATE = 2


def tiny_model(vocabulary):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        use_cache=False,  # With its cache, a model attends across packed samples.
    )
    return LlamaForCausalLM(config)


def train_step(model, optimizer, batches):
    """One optimiser step, in which every trained token weighs the same. It returns their loss."""
    count = shardfmt.global_count([batch["labels"] for batch in batches])
    total = torch.zeros(())
    for batch in batches:
        with nullcontext() if batch is batches[-1] else model.no_sync():
            logits = model(batch["input_ids"], position_ids=batch["position_ids"]).logits
            loss = shardfmt.lm_loss(logits, batch["labels"], label_count=count)
            loss.backward()
        total += loss.detach()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total)
    return float(total) / dist.get_world_size()


def main(source, out):
    # Each rank takes some of the work, and returns when all is done. No collective can time out.
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    chats = shardfmt.convert(
        source, out, tokenizer=tokenizer, chat_field="messages", chat_template="chatml", workers=1
    )
    dist.init_process_group("gloo")
    layout = shardfmt.Pack(SEQ_LEN, strategy="in-order", overlong="error", with_index=True)
    dataset = shardfmt.StreamingDataset(chats, batch_size=1, layout=layout, replication=2)

    model = torch.nn.parallel.DistributedDataParallel(tiny_model(len(tokenizer)))
    shardfmt.check_model(model, layout)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    stream = iter(shardfmt.StreamingDataLoader(dataset))
    while batches := list(islice(stream, ACCUMULATE)):
        rows = [
            batch["__index__"][shardfmt.real_mask(batch)].unique().tolist() for batch in batches
        ]
        loss = train_step(model, optimizer, batches)
        line = json.dumps({"rank": dist.get_rank(), "chats": rows, "loss": round(loss, 5)})
        print(f"{line}\n", end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    dist.destroy_process_group()
