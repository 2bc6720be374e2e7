"""Tiny data and models. Sample i is made of the token FIRST + i, which shows who saw it."""

import contextlib
import json
import warnings

import torch
import torch.distributed as dist
import transformers
import trl
from tokenizers import Tokenizer, models

import shardfmt
from tests.support import write

SAMPLES, FIRST, VOCABULARY = 21, 4, 32
ALL = list(range(SAMPLES))
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
}
SFT = {
    "kind": trl.SFTConfig,
    "dataset_kwargs": {"skip_prepare_dataset": True},
    "bf16": False,
    "gradient_checkpointing": False,
    "pad_to_multiple_of": None,
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Trainer(shardfmt.TrainerMixin, transformers.Trainer):
    pass


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return shardfmt.StreamingDataLoader(self.train_dataset)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def records(label=None, count=SAMPLES, length=None):
    return [
        {"input_ids": [FIRST + i] * (length or 2 + i % 5)} | ({"label": label(i)} if label else {})
        for i in range(count)
    ]


def dataset(folder, samples=None, **options):
    """Each rank writes a copy of its own, and the copies are the same."""
    path = folder / f"data-{dist.get_rank()}"
    if not path.exists():
        write(path, samples or records(), shard_size=300)
    defaults = {"batch_size": 2, "layout": shardfmt.Pad(), "shuffle": True, "window_size": 600}
    return shardfmt.StreamingDataset(path, **defaults | options)


def tokenizer():
    names = ["[PAD]", "[EOS]", "[MASK]", "[UNK]", *map(str, range(VOCABULARY - FIRST))]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "[UNK]"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]", mask_token="[MASK]"
    )


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def bert(kind, **options):
    torch.manual_seed(0)
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return kind(transformers.BertConfig(initializer_range=0.5, **SIZES, **dropout, **options))


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {
        "output_dir": folder / "out",
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "use_cpu": True,
        "ddp_backend": "gloo",
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind(**defaults | options)


def samples_in(tokens):
    return [
        token - FIRST for row in tokens.tolist() for token in dict.fromkeys(row) if token >= FIRST
    ]


def watch(model):
    """A list that gains the tokens of each batch that `model` trains on."""
    seen = []

    def note(module, inputs):
        if module.training:
            seen.append(inputs[0])

    model.get_input_embeddings().register_forward_pre_hook(note)
    return seen


def weights(model):
    return [weight.tolist() for weight in model.parameters()]


def assert_two_shuffled_epochs(batches):
    """`batches` are this rank's."""
    ranks = gathered([samples_in(tokens) for tokens in batches])
    steps = [[sample for own in step for sample in own] for step in zip(*ranks, strict=True)]
    halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    first, second = ([sample for step in half for sample in step] for half in halves)
    assert sorted(first) == sorted(second) == ALL, (first, second)
    assert first != second


def assert_resumed(run, *stops):
    """`run(stop)` trains from the checkpoint after `stop` steps, and gives weights and batches."""
    trained, batches = run(None)
    assert_two_shuffled_epochs(batches)
    for stop in stops:
        resumed, rest = run(stop)
        is_same = (
            resumed == trained,
            [t.tolist() for t in rest] == [t.tolist() for t in batches[stop:]],
        )
        assert gathered(is_same) == [(True, True)] * 2, (stop, is_same, len(rest))


@contextlib.contextmanager
def caught():
    """A list that holds the warnings' messages afterwards."""
    messages = []
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in found]


def remove_our_entry(checkpoint):
    """Make a Trainer's checkpoint look like one of release 0.1.0."""
    path = checkpoint / "trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["Shardfmt"]
    path.write_text(json.dumps(state))
