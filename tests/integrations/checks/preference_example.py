"""`examples/preference_tuning.py`, held to TRL's own pipeline on the same records."""

import json
import runpy

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl

import shardfmt
from tests.models.launch import download
from tests.support import ROOT, write_jsonl

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Peru": "Lima", "Kenya": "Nairobi", "Japan": "Tokyo"}
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
TEXTS = [
    {"prompt": f"The capital of {land} is", "chosen": f" {city}.", "rejected": " not known."}
    for land, city in CAPITALS.items()
]
CHATS = [{k: [{"role": ROLES[k], "content": v.strip()}] for k, v in t.items()} for t in TEXTS]


def check_the_dpo_example_has_the_losses_of_trls_own_pipeline(folder):
    download(TOKENIZER, "tokenizer.json")
    model, source = folder / "tiny", folder / "pairs.jsonl"
    if dist.get_rank() == 0:
        save_tiny_model(model)
        write_jsonl(source, TEXTS + CHATS)
    dist.barrier()
    main = runpy.run_path(str(ROOT / "examples/preference_tuning.py"))["main"]
    main(str(model), source, folder)
    dist.barrier()
    state = json.loads((folder / "run/checkpoint-4/trainer_state.json").read_text())
    assert (folder / "model/model.safetensors").exists()

    own = {"use_cpu": True, "bf16": False, "train_sampling_strategy": "sequential"}
    same = {"per_device_train_batch_size": 2, "learning_rate": 1e-4, "logging_steps": 1}
    args = trl.DPOConfig(folder / "own", num_train_epochs=1, save_strategy="no", **own, **same)
    trainer = trl.DPOTrainer(str(model), args=args, train_dataset=datasets.Dataset.from_list(TEXTS))
    chats, tokenizer = datasets.Dataset.from_list(CHATS), trainer.processing_class
    examples = [*trainer.train_dataset, *trainer._prepare_dataset(chats, tokenizer, args, "train")]
    trainer.train_dataset = [examples[index] for index in global_order(folder / "pairs")]
    trainer.train()

    for name in ("loss", "logps/chosen", "logps/rejected"):
        ours, theirs = (
            [step[name] for step in history if name in step]
            for history in (state["log_history"], trainer.state.log_history)
        )
        assert ours == pytest.approx(theirs, rel=1e-4) and len(set(ours)) == 4, (ours, theirs)


def save_tiny_model(folder):
    """Its weights are large, so that a small step moves the loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=1.0, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def global_order(path):
    """The samples of two epochs on two ranks with batches of two, step by step."""
    options = {"batch_size": 2, "layout": shardfmt.Pad(with_index=True), "shuffle": True}
    ranks = [shardfmt.StreamingDataset(path, rank=n, world_size=2, **options) for n in range(2)]
    loaders = list(map(shardfmt.StreamingDataLoader, ranks))
    steps = [step for _ in range(2) for step in zip(*loaders, strict=True)]
    return [index for step in steps for batch in step for index in batch["__index__"].tolist()]
