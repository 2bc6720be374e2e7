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
    # Collecting garbage among the imports' objects would take longer than most of the work.
    code = f"import gc; gc.disable(); import {modules}; gc.freeze(); gc.enable()"
    launcher = ["-c", f"{code}; torch.distributed.run.main()", "--standalone"]
    settings = ["--local-addr=127.0.0.1", "--start-method=fork", f"--nproc-per-node={ranks}"]
    return python(*launcher, *settings, "--run-path", script, *arguments, **options)
