"""Tiny models with random weights, and a real BERT tokeniser with a made-up vocabulary."""

import torch
import transformers

VOCABULARY = 128


def model(kind, head="AutoModel", **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.AutoConfig.for_model(
        kind, **{"vocab_size": VOCABULARY, **sizes, **heads, **ids, **settings}
    )
    torch.manual_seed(0)
    return getattr(transformers, head).from_config(config).eval()


def tokenizer():
    """Its special tokens come last, so token 0, which pads data from elsewhere, is a plain word."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*(f"w{n}" for n in range(VOCABULARY - len(special))), *special]
    return transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})


def gradients(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([each.flatten() for each in found])
