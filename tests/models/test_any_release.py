"""Packed samples stay apart, or are refused by version, under whichever transformers is installed.

.ci/oldest-transformers runs this file with the oldest one that the package declares.
"""

import contextlib

import pytest
import torch
import transformers

import shardfmt
from shardfmt import Pack, UsageError
from shardfmt.models.releases import release_of
from tests.models import tiny
from tests.support import write_tokens

pytestmark = pytest.mark.filterwarnings("ignore:shardfmt finds out from the call stack")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), [3, 5, 2, 6])


def llama(kernel="sdpa"):
    options = {"attn_implementation": kernel, "use_cache": False, "initializer_range": 0.5}
    return tiny.model("llama", "AutoModelForCausalLM", **options)


def refused_before(release, message):
    if release_of("transformers") < release:
        return pytest.raises(UsageError, match=message)
    return contextlib.nullcontext()


def assert_unpacked_loss(trainer_class, model, rows, data, folder):
    samples = [torch.as_tensor(sample["input_ids"]).long()[None] for sample in data]
    total = sum(model(each, labels=each).loss.item() * (each.numel() - 1) for each in samples)
    options = {"max_steps": 1, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    args = transformers.TrainingArguments(str(folder), disable_tqdm=True, **options)
    found = trainer_class(model, args, train_dataset=rows).train().training_loss
    assert found == pytest.approx(total / 12, rel=1e-5)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_positions_keep_samples_apart_or_are_refused(data, kernel, tmp_path):
    view = shardfmt.StreamingDataset(data, batch_size=2, layout=Pack(8)).as_map()
    with refused_before((4, 53), r"takes transformers 4\.53 or later"):
        assert_unpacked_loss(transformers.Trainer, llama(kernel), view, data, tmp_path)
    with refused_before((4, 53), r"(?s)leaks.*causal_mask.*takes transformers 4\.53 or later"):
        shardfmt.check_model(llama(kernel))


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_a_mask_keeps_samples_apart(data, kernel, tmp_path):
    layout = Pack(8, attention="causal_mask")
    view = shardfmt.StreamingDataset(data, batch_size=2, layout=layout).as_map()
    assert_unpacked_loss(transformers.Trainer, llama(kernel), view, data, tmp_path)
    shardfmt.check_model(llama(kernel), layout)


def test_the_mixin_keeps_samples_apart_or_is_refused(data, tmp_path):
    class Trainer(shardfmt.TrainerMixin, transformers.Trainer):
        pass

    dataset = shardfmt.StreamingDataset(data, batch_size=2, layout=Pack(8))
    with refused_before((4, 57), r"needs transformers 4\.57 or later"):
        assert_unpacked_loss(Trainer, llama(), dataset, data, tmp_path)
