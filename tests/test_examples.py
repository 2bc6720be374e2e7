import huggingface_hub
import numpy as np
import pytest

import shardfmt
from tests.support import ROOT, python, torchrun


def test_the_demo_shows_that_the_counts_agree():
    assert "The counts agree: 5 batches a rank" in python(ROOT / "examples/quickstart.py").stdout


def test_embeddings_refreshed_twice_search_alike_on_one_and_two_ranks(tmp_path):
    try:
        huggingface_hub.hf_hub_download(
            "sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"
        )
    except OSError:
        pytest.skip("the encoder cannot be downloaded")
    passages = shardfmt.convert(ROOT / "examples/sample.jsonl", tmp_path / "passages")
    shown = torchrun(
        2, ROOT / "examples/embedding_refresh.py", tmp_path / "passages", tmp_path / "vectors"
    ).stdout
    assert shown.count("both searches agree") == shown.count("'Suitcase', 'Rowing']") == 2
    first, second = (shardfmt.open(tmp_path / "vectors", version=f"step-{n}") for n in (2, 4))
    assert (
        list(first.column("__id__"))
        == list(second.column("__id__"))
        == list(passages.column("__id__"))
    )
    assert not np.array_equal(first.column("vector"), second.column("vector"))
