"""Fine-tune a Hugging Face model on packed chats, training only on the assistant's turns.

    torchrun --nproc-per-node=2 examples/chat_fine_tuning.py MODEL CHATS.jsonl FOLDER

Each record has "messages", a list of turns with a "role" and a "content". Run it again with the
same folder, on any number of processes, and it goes on from its last checkpoint.
"""

import sys
from pathlib import Path

import torch
import transformers

import shardfmt

SEQ_LEN = 256  # Raise it to fit your longest chat.
BATCH_SIZE = 1


class Trainer(shardfmt.TrainerMixin, transformers.Trainer): ...


def main(model_name, records, folder):
    # Every rank makes this call, and they share the work. The model's own chat template is used.
    chats = shardfmt.convert(records, folder / "chats", tokenizer=model_name, chat_field="messages")
    layout = shardfmt.Pack(SEQ_LEN, overlong="error")
    dataset = shardfmt.StreamingDataset(chats, batch_size=BATCH_SIZE, layout=layout, shuffle=True)

    has_gpu = torch.cuda.is_available()
    arguments = transformers.TrainingArguments(
        folder / "run",
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=2,
        learning_rate=1e-4,
        logging_steps=1,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        ddp_find_unused_parameters=False,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    trainer = Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=any(folder.glob("run/checkpoint-*")))
    trainer.save_model(folder / "model")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
