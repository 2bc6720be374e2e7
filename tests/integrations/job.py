"""Runs every check of `checks/` under torchrun, in one job, as the imports take most of the time.

A check gathers what the ranks saw before it asserts, so that they fail together.
"""

import importlib
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def main(folder, *names):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    failures = {}
    for name in names:
        module, function = name.split(".")
        check = getattr(importlib.import_module(f"tests.integrations.checks.{module}"), function)
        try:
            check(Path(folder, name))
            failures[name] = ""
        except BaseException:  # `pytest.raises` fails with no Exception.
            failures[name] = traceback.format_exc()
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    main(*sys.argv[1:])
    # Only once the model is gone. If DDP is the last to hold a gloo group, freeing it can hang.
    dist.destroy_process_group()
