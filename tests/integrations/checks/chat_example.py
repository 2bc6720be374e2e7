"""`examples/chat_fine_tuning.py`, held to the loss of each chat on its own."""

import json
import runpy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import cross_entropy

import shardfmt
from tests.integrations.checks.preference_example import TOKENIZER, save_tiny_model
from tests.models.launch import download
from tests.support import ROOT

SOURCE = ROOT / "examples/curriculum.jsonl"


def check_the_chat_example_trains_on_the_replies_alone_and_resumes(folder):
    download(TOKENIZER, "tokenizer.json")
    if dist.get_rank() == 0:
        save_tiny_model(folder / "tiny")
    dist.barrier()
    example = runpy.run_path(str(ROOT / "examples/chat_fine_tuning.py"))
    weights = []
    for _ in range(2):  # The second run finds the first one's checkpoint, and has no step left.
        example["main"](str(folder / "tiny"), SOURCE, folder)
        dist.barrier()
        weights.append((folder / "model/model.safetensors").read_bytes())
        dist.barrier()
    assert weights[0] == weights[1] != (folder / "tiny/model.safetensors").read_bytes()

    layout = shardfmt.Pack(example["SEQ_LEN"], with_index=True)
    dataset = shardfmt.StreamingDataset(folder / "chats", batch_size=1, layout=layout, shuffle=True)
    loader = shardfmt.StreamingDataLoader(dataset)
    state = json.loads(
        (folder / f"run/checkpoint-{2 * len(loader)}/trainer_state.json").read_text()
    )
    records = [json.loads(line) for line in SOURCE.read_text("utf-8").splitlines()]
    first_chats = [records[n]["messages"] for n in {each["index"] for each in loader.samples_at(0)}]
    assert len(first_chats) > 2
    expected = loss_of_replies(folder / "tiny", first_chats)
    assert state["log_history"][0]["loss"] == pytest.approx(expected, rel=1e-4)


@torch.no_grad()
def loss_of_replies(path, chats):
    """The mean loss of the assistant's tokens, by transformers alone and with no packing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    losses = []
    for chat in chats:
        for number, turn in enumerate(chat):
            if turn["role"] != "assistant":
                continue
            prompt = tokenizer.apply_chat_template(chat[:number], add_generation_prompt=True)
            reply = tokenizer(turn["content"] + tokenizer.eos_token)["input_ids"]
            logits = model(torch.tensor([prompt["input_ids"] + reply[:-1]])).logits[0]
            losses.append(
                cross_entropy(logits[-len(reply) :], torch.tensor(reply), reduction="none")
            )
    return torch.cat(losses).mean().item()
