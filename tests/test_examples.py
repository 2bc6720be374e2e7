import json
import os
import re
import runpy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import shardfmt
from shardfmt import Pad
from tests.models.launch import download, forked_torchrun
from tests.support import ROOT, python

BERT = ["transformers.models.bert.modeling_bert", "transformers.models.auto.tokenization_auto"]


def reports(shown):
    return [json.loads(line) for line in shown.splitlines() if line.startswith("{")]


def test_the_demo_shows_that_the_counts_agree():
    assert "The counts agree: 5 batches a rank" in python(ROOT / "examples/quickstart.py").stdout


def test_embeddings_refreshed_twice_search_alike_on_one_and_two_ranks(tmp_path):
    download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    passages = shardfmt.convert(ROOT / "examples/sample.jsonl", tmp_path / "passages")
    shown = forked_torchrun(
        2,
        ROOT / "examples/embedding_refresh.py",
        tmp_path / "passages",
        tmp_path / "vectors",
        imports=BERT,
    ).stdout
    assert shown.count("both searches agree") == shown.count("'Suitcase', 'Rowing']") == 2
    first, second = (shardfmt.open(tmp_path / "vectors", version=f"step-{n}") for n in (2, 4))
    assert (
        list(first.column("__id__"))
        == list(second.column("__id__"))
        == list(passages.column("__id__"))
    )
    assert not np.array_equal(first.column("vector"), second.column("vector"))


def test_ranks_take_equal_steps_on_a_builder_and_validate_each_question_once(tmp_path):
    download("google-bert/bert-base-uncased", "tokenizer.json")
    shown = forked_torchrun(
        2,
        ROOT / "examples/uneven_ranks.py",
        tmp_path / "questions",
        imports=[*BERT, "datasets"],
        env=os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache")},
    ).stdout
    lines = re.findall(r"rank (\d), epoch (\d): (\d+) steps, (\d+) of (\d+) right", shown)
    _, epochs, steps, right, asked = np.array(lines, int).T
    sizes = [len(shardfmt.open(tmp_path / "questions", split=s)) for s in ("train", "validation")]
    assert sizes == [203, 31]
    assert (steps.tolist(), asked.tolist()) == ([203 // 8] * 4, [31] * 4)
    assert right[epochs == 1].min() >= 26  # Chance gives 10.


def test_four_ranks_tokenise_together_and_train_in_order_as_one_process_would(tmp_path):
    download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    script, source = ROOT / "examples/slow_tokenising.py", ROOT / "examples/curriculum.jsonl"
    imports = ["transformers.models.llama.modeling_llama", *BERT]
    steps = reports(forked_torchrun(4, script, source, tmp_path / "chats", imports=imports).stdout)
    rows = [[r for s in steps if s["rank"] == rank for r in s["chats"]] for rank in range(4)]
    assert rows[0] == rows[1] and rows[2] == rows[3]
    in_turn = [row for pair in zip(rows[0], rows[2], strict=True) for row in pair]
    assert [chat for row in in_turn for chat in row] == list(range(19))
    assert max(map(len, in_turn)) > 1

    example = runpy.run_path(str(script))
    tokenizer = example["AutoTokenizer"].from_pretrained(example["TOKENIZER"])
    model = example["tiny_model"](len(tokenizer))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    unpacked = list(shardfmt.StreamingDataset(tmp_path / "chats", batch_size=1, layout=Pad()))
    assert tokenizer.eos_token == tokenizer.pad_token
    assert (
        tokenizer.decode(unpacked[0]["labels"][unpacked[0]["labels"] >= 0]) == "It is 3.<|im_end|>"
    )
    for number, step in enumerate(step for step in steps if step["rank"] == 0):
        chats = [unpacked[chat] for row in in_turn[4 * number : 4 * number + 4] for chat in row]
        logits = torch.cat([model(chat["input_ids"][None]).logits[0, :-1] for chat in chats])
        loss = cross_entropy(logits, torch.cat([chat["labels"][1:] for chat in chats]))
        assert step["loss"] == pytest.approx(loss.item(), abs=1e-3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_spawned_workers_with_an_empty_registry_deliver_each_sample_once(tmp_path):
    download("google-bert/bert-base-uncased", "tokenizer.json")
    passages = shardfmt.convert(ROOT / "examples/sample.jsonl", tmp_path)
    found = reports(forked_torchrun(2, ROOT / "examples/worker_registry.py", tmp_path).stdout)
    found.sort(key=lambda report: (report["epoch"], report["rank"]))
    first, second = (found[n]["samples"] + found[n + 1]["samples"] for n in (0, 2))
    assert sorted(first) == sorted(second) == list(range(len(passages))) and first != second
    assert {(len(r["losses"]), r["registered in the worker"]) for r in found} == {(5, 0)}
    assert sum(found[2]["losses"]) < sum(found[0]["losses"])


def test_the_ragged_batches_example_sees_every_row_once_in_each_epoch(tmp_path):
    download("google-bert/bert-base-cased", "tokenizer.json")
    script, imports = ROOT / "examples/ragged_batches.py", [*BERT, "transformers.trainer"]
    shown = forked_torchrun(2, script, tmp_path, imports=imports).stdout
    assert "3 epochs in 90 steps" in shown
    assert shown.count("120 rows, of which 120 differ") == 3
