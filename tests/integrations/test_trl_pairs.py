"""Where the prompt of a pair ends, for TRL's `DPOTrainer`."""

import pyarrow as pa
import pytest

import shardfmt
from shardfmt import Pad, StreamingDataset
from shardfmt.integrations.trl_pairs import PairExamples
from tests.support import write


def examples(data, layout=None, **options):
    rows = StreamingDataset(data, batch_size=2, layout=layout or Pad())
    return list(map(PairExamples(**options), rows))


def chat(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]


def converted(folder, chosen, rejected, **options):
    table = pa.table({"chosen": [chosen], "rejected": [rejected]})
    return shardfmt.convert(table, folder, tokenizer="bytes", workers=1, **options)


def text(ids):
    return bytes(token for token in ids if token < 256).decode()


CHATS = {"chat_field": ["chosen", "rejected"], "chat_template": "chatml"}


@pytest.mark.filterwarnings("error")
def test_shared_turns_are_the_prompt_but_the_shared_start_of_a_reply_is_not(tmp_path):
    data = converted(tmp_path, chat("Q", "A", "R", "so yes"), chat("Q", "A", "R", "so no"), **CHATS)
    (example,) = examples(data, splits_prompt=True)
    assert text(example["prompt_ids"]).endswith("assistant\n")
    assert text(example["chosen_ids"]).startswith("so yes")
    assert example["prompt_ids"] + example["rejected_ids"] == data[0]["rejected_ids"].tolist()


def test_masked_tokens_that_dpo_will_score_get_a_warning(tmp_path):
    data = converted(tmp_path, chat("Q", "A", "R", "B"), chat("Q", "C", "R", "B"), **CHATS)
    with pytest.warns(UserWarning, match="includes masked tokens"):
        examples(data, splits_prompt=True)


def test_without_masks_the_prompt_is_what_the_sides_have_in_common(tmp_path):
    data = converted(tmp_path, "Q? yes", "Q? no", text_field=["chosen", "rejected"])
    (example,) = examples(data, splits_prompt=True)
    assert list(map(text, example.values())) == ["Q? ", "yes", "no"]
    labelled = Pad(keys=["input_ids", "attention_mask", "labels"])  # As in a mix with masks.
    assert examples(data, labelled, splits_prompt=True) == [example]


def test_tokens_that_are_stored_as_trl_has_them_come_back_so(tmp_path):
    records = [
        {"prompt_ids": [1, 2], "chosen_ids": [3, 4], "rejected_ids": [3, 5, 6]},
        {"prompt_ids": [7], "chosen_ids": [8], "rejected_ids": [9]},
    ]
    data, layout = write(tmp_path, records), Pad(column=["prompt", "chosen", "rejected"])
    assert examples(data, layout, splits_prompt=True) == records
    with pytest.warns(UserWarning, match="longer than the trainer's max_length of 4"):
        whole = examples(data, layout, max_length=4)
    assert whole[1] == {"chosen_ids": [7, 8], "rejected_ids": [7, 9]}
