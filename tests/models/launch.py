"""What jobs with real models need."""

import huggingface_hub
import pytest

from tests.support import python


def download(model, *files):
    try:
        for file in files:
            huggingface_hub.hf_hub_download(model, file)
    except OSError:
        pytest.skip(f"{model} cannot be downloaded")


def forked_torchrun(ranks, script, *arguments, imports=(), **options):
    """`torchrun`, with the costly imports made once and the ranks forked from them."""
    modules = ", ".join(["torch._dynamo", "torch.distributed.run", *imports])
    launcher = ["-c", f"import {modules}; torch.distributed.run.main()", "--standalone"]
    settings = ["--local-addr=127.0.0.1", "--start-method=fork", f"--nproc-per-node={ranks}"]
    return python(*launcher, *settings, "--run-path", script, *arguments, **options)
