from tests.support import python


def test_no_public_name_imports_a_trainer():
    trainers = {"accelerate", "datasets", "lightning", "pytorch_lightning", "transformers", "trl"}
    loaded = python("-c", "import sys; from shardfmt import *; print(*sys.modules)").stdout.split()
    assert "shardfmt.integrations.huggingface" in loaded
    assert trainers.intersection(loaded) == set()
