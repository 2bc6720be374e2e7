"""Ragged batches: BERT rows of 1 to 6 tokens under an unmodified Trainer, on several processes.

    torchrun --nproc-per-node=2 examples/ragged_batches.py FOLDER

Trainer joins an iterable dataset's batches on rank 0, which fails when their widths differ. With
`as_map()`, each rank builds its own batches, and nothing is joined.
"""

import sys
from pathlib import Path

import pyarrow as pa
import torch.distributed as dist
import transformers
from accelerate.utils import gather_object

import shardfmt

BATCH_SIZE, EPOCHS = 2, 3


def ragged_rows(tokenizer):
    texts = [" ".join([letter] * n) for letter in "abcdefghijklmnopqrst" for n in range(1, 7)]
    return pa.table({"input_ids": tokenizer(texts, add_special_tokens=False)["input_ids"]})


def main(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
    arguments = transformers.TrainingArguments(
        folder / "checkpoints",
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=EPOCHS,
        learning_rate=1e-2,
        use_cpu=True,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        save_strategy="no",
    )
    shardfmt.convert(ragged_rows(tokenizer), folder / "rows")  # On every rank.
    layout = shardfmt.Pad(pad_id=tokenizer.pad_token_id)
    dataset = shardfmt.StreamingDataset(
        folder / "rows", batch_size=BATCH_SIZE, layout=layout, shuffle=True
    )

    masking, seen = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3), []

    def collate(rows):
        seen.extend(tuple(row["input_ids"][row["attention_mask"] == 1].tolist()) for row in rows)
        return masking(rows)

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    model = transformers.BertForMaskedLM(config)
    trainer = transformers.Trainer(model, arguments, collate, train_dataset=dataset.as_map())
    steps = trainer.train().global_step

    share = len(seen) // EPOCHS
    epochs = [gather_object(seen[n * share : (n + 1) * share]) for n in range(EPOCHS)]
    if trainer.is_world_process_zero():
        print(f"{EPOCHS} epochs in {steps} steps")
        for number, rows in enumerate(epochs):
            print(f"Epoch {number}: {len(rows)} rows, of which {len(set(rows))} differ")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    if dist.is_initialized():
        dist.destroy_process_group()
