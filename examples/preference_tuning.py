"""Preference tuning: TRL's DPOTrainer on pairs that are tokenised once, and streamed from shards.

    torchrun --nproc-per-node=2 examples/preference_tuning.py MODEL PAIRS.jsonl FOLDER

Each record has a "prompt", a "chosen" and a "rejected" completion, as texts or as turns. Run it
again with the same folder, on any number of processes, and it goes on from its last checkpoint.
"""

import sys
from pathlib import Path

import torch
import trl

import shardfmt


class DPOTrainer(shardfmt.TrainerMixin, trl.DPOTrainer): ...


def main(model, records, folder):
    # Every rank makes this call, and they share the work.
    pairs = shardfmt.convert(
        records,
        folder / "pairs",
        tokenizer=model,
        prompt_field="prompt",
        completion_field=["chosen", "rejected"],
    )
    # A pair is left out if either side has more than 1,024 tokens.
    layout = shardfmt.Pad(max_length=1024, overlong="drop")
    dataset = shardfmt.StreamingDataset(pairs, batch_size=2, layout=layout, shuffle=True)

    has_gpu = torch.cuda.is_available()
    arguments = trl.DPOConfig(
        folder / "run",
        per_device_train_batch_size=2,
        num_train_epochs=2,
        learning_rate=1e-4,
        logging_steps=1,
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    trainer = DPOTrainer(model, args=arguments, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=any(folder.glob("run/checkpoint-*")))
    trainer.save_model(folder / "model")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
