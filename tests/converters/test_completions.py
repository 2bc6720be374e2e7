"""Prompts with completions, and Alpaca records."""

import json
from itertools import groupby, product

import datasets
import pytest
import transformers
import trl
from tokenizers import normalizers

import shardfmt
from shardfmt.errors import RecordError, StorageError, UsageError
from shardfmt.format.from_python import from_records
from tests.converters import chat_styles as styles
from tests.converters.chatting import MASK, chat, load, tokenizer_with, turn
from tests.converters.test_tokenize import download
from tests.support import contents, write_jsonl

PAIR = {"prompt_field": "prompt", "completion_field": "completion"}
PREFERENCE = {"prompt_field": "prompt", "completion_field": ["chosen", "rejected"]}
ALPACA = {"prompt_field": "instruction", "completion_field": "output"}


def tokenise(records, tokenizer="bytes", found=None, **options):
    """The samples, which must be the same whether or not the records were ever Python's."""
    loaded, samples = load(tokenizer=tokenizer, **options), from_records(records)
    said = []
    result = loaded.apply(samples, records, lambda finding, row: said.append((finding.what, row)))
    assert loaded.apply(samples).equals(result)
    assert said == (found or [])
    return result.to_pylist()


def shown(sample, tokenizer=None, field=None):
    """A sample's text, with what is trained on in braces."""
    ids, mask = (f"{field}_ids", f"__{field}_loss_mask__") if field else ("input_ids", MASK)
    texts = []
    for is_trained, run in groupby(zip(sample[mask], sample[ids], strict=True), lambda p: p[0]):
        run = [token for _, token in run]
        if tokenizer:
            text = tokenizer.decode(run)
        else:
            text = b"".join(b"$" if token == 256 else bytes([token]) for token in run).decode()
        texts.append(f"{{{text}}}" if is_trained else text)
    return "".join(texts)


def pairs(*texts):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in texts]


def test_texts_are_joined_with_nothing_between_and_one_trained_end_token():
    records = pairs(("Née:", " 中"), ("", "All"), ("Nothing", ""), ("", ""))
    empty = [("with an empty completion", row) for row in (2, 3)]
    samples = tokenise([record | {"n": 1} for record in records], found=empty, **PAIR)
    assert list(map(shown, samples)) == ["Née:{ 中$}", "{All$}", "Nothing{$}", "{$}"]
    assert list(samples[0]) == ["n", "input_ids", MASK]
    assert shown(tokenise(records[:1], add_eos=False, **PAIR)[0]) == "Née:{ 中}"
    assert list(tokenise(records[:1], train_on="all", **PAIR)[0]) == ["input_ids"]


@pytest.mark.parametrize("kind", ["byte-level", "pieces", "prefixed"])
def test_the_ids_are_the_joined_texts_and_a_token_across_the_join_is_trained(kind):
    tokenizer = tokenizer_with(None, kind)
    text = "It is the end of the é day"
    records = pairs(*((text[:cut], text[cut:]) for cut in range(len(text))))
    whole = tokenizer(text, return_offsets_mapping=True)
    assert len(whole["input_ids"]) < len(text) - 5
    for cut, sample in enumerate(tokenise(records, tokenizer, **PAIR)):
        assert sample["input_ids"] == [*whole["input_ids"], tokenizer.eos_token_id]
        assert sample[MASK] == [*(stop > cut for _, stop in whole["offset_mapping"]), True]


@pytest.mark.parametrize("kind", ["byte-level", "pieces"])
def test_a_text_that_a_normaliser_changes_does_not_shift_the_masks_of_its_neighbours(kind):
    tokenizer = tokenizer_with(None, kind)
    steps = [normalizers.NFKC(), normalizers.Replace("~", "")]
    own = tokenizer.backend_tokenizer.normalizer
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [own])])
    texts = ["the end", "\ufdfa", "e\u0301 \uff41", "~~~~~~", "day"]
    records = pairs(*product(texts, texts))
    for record, sample in zip(records, tokenise(records, tokenizer, **PAIR), strict=True):
        whole = tokenizer(record["prompt"] + record["completion"], return_offsets_mapping=True)
        cut = len(record["prompt"])
        assert sample[MASK] == [*(stop > cut for _, stop in whole["offset_mapping"]), True]


def test_there_is_one_start_token_and_one_end_token_that_is_the_completions():
    tokenizer = tokenizer_with(None)
    records = pairs(("<s>Q", "A</s>"), ("Q</s>", ""))
    found = [("with an empty completion", 1)]
    samples = tokenise(records, tokenizer, found, add_bos=True, **PAIR)
    assert [shown(each, tokenizer) for each in samples] == ["<s>Q{A</s>}", "<s>Q</s>{</s>}"]


def test_only_the_completions_replies_are_trained_however_the_record_spells_them():
    asked, answer = chat("A", "B", "C"), turn("assistant", "D")
    spellings = [
        (asked, [answer]),
        (asked, answer),
        (asked, "D"),
        (json.dumps(asked), json.dumps([answer])),
        (asked, [*asked, answer]),
        ("C", [*asked, answer]),
        ([{"from": "human", "value": "A"}, *asked[1:]], {"from": "gpt", "value": "D"}),
    ]
    tokenizer = tokenizer_with(styles.CHATML)
    text = tokenizer.apply_chat_template([*asked, answer], tokenize=False)
    for sample in tokenise(pairs(*spellings), tokenizer, **PAIR):
        assert shown(sample, tokenizer) == text.replace("D<|im_end|>", "{D<|im_end|>}")


def test_texts_and_turns_may_share_a_file_and_a_chosen_template_writes_both():
    tokenizer = tokenizer_with(styles.CHATML)
    records = pairs((chat("Q"), "A"), ("Q", "A"), ("Q", [turn("assistant", "")]), ("R", ""))
    found = [("with an empty completion", 3), ("with an empty reply", 2)]
    texts = [shown(each, tokenizer) for each in tokenise(records, tokenizer, found, **PAIR)]
    assert texts[1::2] == ["Q{A</s>}", "R{</s>}"]
    assert texts[0].endswith("\n{A<|im_end|>}\n") and texts[2].endswith("\n{<|im_end|>}\n")
    first, second = tokenise(records[:2], chat_template="chatml", **PAIR)
    assert first == second and shown(first).endswith("assistant\n{A<|im_end|>}\n")
    first, second = tokenise(records[:2], tokenizer, chat_template="tokenizer", **PAIR)
    assert first == second and shown(first, tokenizer) == texts[0]


def test_a_tools_result_in_a_completion_is_not_trained():
    turns = [turn("assistant", "A"), turn("tool", "R"), turn("assistant", "B")]
    record = {"prompt": "Q", "completion": turns, "system": "S"}
    text = shown(tokenise([record], chat_template="chatml", **PAIR)[0])
    assert text.startswith("<|im_start|>system\nS") and text.count("{") == 2
    assert "{A<|im_end|>}" in text and "{B<|im_end|>}" in text


def test_alpaca_records_get_stanfords_prompt_or_a_chat_templates():
    records = [
        {"instruction": "Add.", "input": "1, 2", "output": "3"},
        {"instruction": "Greet.", "input": "", "output": "Hi"},
        {"instruction": "And?", "output": "C", "system": "Be brief.", "history": [["A?", "B"]]},
    ]
    noted = [("written in Alpaca's prompt, not by a chat template", row) for row in range(3)]
    samples = tokenise(records, found=noted, **ALPACA)
    assert list(map(shown, samples)) == [
        "Below is an instruction that describes a task, paired with an input that provides further "
        "context. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n{3$}",
        "Below is an instruction that describes a task. Write a response that appropriately "
        "completes the request.\n\n### Instruction:\nGreet.\n\n### Response:\n{Hi$}",
        "Be brief.\n\n### Instruction:\nA?\n\n### Response:\nB"
        "\n\n### Instruction:\nAnd?\n\n### Response:\n{C$}",
    ]
    assert list(samples[0]) == ["system", "input_ids", MASK]
    chats = [shown(each) for each in tokenise(records, chat_template="chatml", **ALPACA)]
    assert [text.replace("<|im_start|>", "").replace("<|im_end|>", "|") for text in chats] == [
        "user\nAdd.\n\n1, 2|\nassistant\n{3|}\n",
        "user\nGreet.|\nassistant\n{Hi|}\n",
        "system\nBe brief.|\nuser\nA?|\nassistant\nB|\nuser\nAnd?|\nassistant\n{C|}\n",
    ]


def test_lists_that_python_has_printed_get_a_warning():
    printed = "with a list that Python has printed, which is tokenised as one text"
    records = pairs(("Sort.", str(["a"])), ("Hi", str([turn("assistant", "Hello")])))
    tokenise(records, found=[(printed, 1)], **PAIR)
    records = [{"question": "[1]", "documents": text} for text in ("['a' b", str(["a", "b's"]))]
    tokenise(records, found=[(printed, 1)], text_field=["question", "documents"])


def test_a_completion_that_repeats_its_prompt_gets_a_warning():
    texts = [("Q: a", "Q: a A: b"), ("Right.", "Right."), ("", "b")]
    tokenise(pairs(*texts), found=[("with a completion that repeats its prompt", 0)], **PAIR)


def test_a_prompt_may_have_several_fields_and_one_that_is_forgotten_gets_a_warning():
    records = [
        {"instruction": "Who?", "context": "Ann did.", "response": "Ann", "system": None},
        {"instruction": "Why?", "context": "", "response": "So", "system": "Be brief."},
    ]
    system = ("with a field 'system' that a plain prompt leaves out", 1)
    options = {"prompt_field": ["instruction", "context"], "completion_field": "response"}
    samples = tokenise(records, found=[system], **options)
    assert list(map(shown, samples)) == ["Who?\n\nAnn did.{Ann$}", "Why?{So$}"]
    found = [system, ("with a field 'context' that the prompt leaves out", 0)]
    tokenise(records, found=found, **options | {"prompt_field": "instruction"})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"prompt": None}, "'prompt' is missing or null"),
        ({"completion": None}, "'completion' is missing or null"),
        ({"completion": 4}, "'completion' is of type int"),
        ({"completion": "\ud800"}, "'completion' has half of a surrogate pair"),
        ({"prompt": [{"role": "user"}]}, "'prompt' has a bad turn 1"),
        ({"completion": []}, "'completion' is empty"),
        ({"prompt": chat("Q", "A"), "completion": chat("R")}, "'completion' has no assistant turn"),
    ],
)
def test_a_bad_record_is_named_with_its_row_and_field(bad, message):
    good = pairs(("Q", "A"), (chat("Q"), "A"))
    with pytest.raises(RecordError, match=f"^{message}") as caught:
        tokenise([*good, good[0] | bad], tokenizer_with(styles.CHATML), **PAIR)
    assert caught.value.row == 2


def test_turns_without_a_template_and_options_that_do_not_fit_are_refused():
    with pytest.raises(RecordError, match=r"bytes has no chat template.*Pass --chat-template"):
        tokenise(pairs((chat("Q"), "A")), **PAIR)
    with pytest.raises(RecordError, match="'completion' has a bad turn 1"):
        tokenise(pairs(("Q", ["A", "B"])), **PAIR)
    with pytest.raises(RecordError, match=r"'completion' is missing. Pass --completion-field"):
        tokenise([{"prompt": "Q", "answer": "A"}], **PAIR)
    for options, message in [
        ({"completion_field": None}, "Pass both"),
        ({"completion_field": []}, "completion_field is empty"),
        ({"completion_field": "prompt"}, "'prompt' cannot be both"),
        ({"chat_field": "messages"}, "not both"),
        ({"chat_template": "tokenizer"}, "bytes has no chat template"),
        ({"chat_template_kwargs": {"a": 1}}, "bytes has no chat template"),
        ({"tokenizer": None}, "Pass --tokenizer"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(**PAIR | {"tokenizer": "bytes"} | options)


@pytest.mark.parametrize("layout", [shardfmt.Pack(16), shardfmt.Pad()], ids=["Pack", "Pad"])
def test_batches_have_labels_on_the_completions_only(tmp_path, layout):
    source = write_jsonl(tmp_path / "a.jsonl", pairs(("Who?", "Me"), ("A long prompt", "!")))
    data = shardfmt.convert(source, tmp_path / "out", tokenizer="bytes", workers=1, **PAIR)
    rows = shardfmt.StreamingDataset(data, batch_size=1, layout=layout)
    labels = [[label for label in row["labels"].tolist() if label != -100] for row in rows]
    assert sorted(labels) == [[*b"!", 256], [*b"Me", 256]]


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_field": "other"},
        {"prompt_field": ["prompt", "other"]},
        {"completion_field": "other"},
        {"completion_field": ["completion", "other"]},
        {"prompt_field": "completion", "completion_field": "prompt"},
        {"prompt_field": None, "completion_field": None, "text_field": "completion"},
        {"chat_template": "chatml"},
        {"train_on": "all"},
        {"add_eos": False},
        {"keep_text": True},
        {"compression": "none"},
    ],
)
def test_a_rerun_knows_its_own_completions_and_notices_a_changed_option(tmp_path, change):
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "A", "other": "B"}])
    out, options = tmp_path / "out", {"tokenizer": "bytes", "workers": 1, **PAIR}
    shardfmt.convert(source, out, **options)
    before = contents(out)
    shardfmt.convert(source, out, **options | {"prompt_field": ["prompt"], "compression": "zstd"})
    with pytest.raises(StorageError, match=r"has changed: (the tokeniser|.*compression)"):
        shardfmt.convert(source, out, **options | change)
    assert contents(out) == before


@pytest.fixture(scope="module")
def smol():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


def prepared(trainer, records, tokenizer, folder):
    """What one of TRL's trainers makes of the records."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    models = {"model": transformers.LlamaForCausalLM(config)}
    if trainer == "DPO":
        models["ref_model"] = transformers.LlamaForCausalLM(config)
    arguments = getattr(trl, f"{trainer}Config")(folder, use_cpu=True, bf16=False, report_to=[])
    return getattr(trl, f"{trainer}Trainer")(
        **models,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer,
    ).train_dataset


TEXTS = [("The sky is", " blue."), ("The sky is ", "blue."), ("Unbel", "ievable"), ("Q:\n", "A")]


def test_texts_get_the_ids_and_labels_that_trl_gives_them(smol, tmp_path):
    records = pairs(*TEXTS, ("Done?", " Yes<|im_end|>"))
    theirs = prepared("SFT", records, smol, tmp_path)
    for sample, their in zip(tokenise(records, smol, **PAIR), theirs, strict=True):
        assert sample["input_ids"] == their["input_ids"]
        assert sample[MASK] == [label != -100 for label in their["labels"]]


def test_preferences_get_trls_sequences_and_one_start_for_both_completions(smol, tmp_path):
    records = [{"prompt": prompt, "chosen": text, "rejected": "1 no"} for prompt, text in TEXTS]
    theirs = prepared("DPO", records, smol, tmp_path)
    for sample, their in zip(tokenise(records, smol, **PREFERENCE), theirs, strict=True):
        for field in ("chosen", "rejected"):
            prompt, completion = their["prompt_ids"], their[f"{field}_ids"]
            assert sample[f"{field}_ids"] == prompt + completion
            assert sample[f"__{field}_loss_mask__"] == [0] * len(prompt) + [1] * len(completion)


def test_preferences_as_turns_get_trls_sequences_and_train_up_to_the_end_token(smol, tmp_path):
    replies = {"chosen": [turn("assistant", "Blue.")], "rejected": [turn("assistant", "Red, no?")]}
    records = [{"prompt": chat("Hi", "Hello", "The sky?")} | replies]
    [their], [sample] = (
        prepared("DPO", records, smol, tmp_path),
        tokenise(records, smol, **PREFERENCE),
    )
    for field in replies:
        prompt, completion = their["prompt_ids"], their[f"{field}_ids"]
        assert sample[f"{field}_ids"] == prompt + completion
        assert smol.decode(completion[-2:]) == "<|im_end|>\n"
        trained = [0] * len(prompt) + [1] * (len(completion) - 1) + [0]
        assert sample[f"__{field}_loss_mask__"] == trained


def test_a_completion_that_may_be_a_chat_written_as_json_is_told():
    options, question = PAIR | {"chat_template": "chatml"}, "Write a chat"
    written = json.dumps([turn("user", "x"), turn("assistant", "y")])
    repeating = json.dumps([turn("user", question), turn("assistant", "y")])
    found = [("with a completion of JSON text that was read as further turns", 1)]
    tokenise(pairs((question, repeating), (question, written)), found=found, **options)
    (sample,) = tokenise(pairs((question, [turn("assistant", written)])), **options)
    assert f"{{{written}<|im_end|>}}" in shown(sample)
    with pytest.raises(RecordError, match="put it into a turn"):
        tokenise(pairs((question, '[{"from": "Al", "value": "5"}]')), **options)
