"""Runs checks of `checks/` on each number of processes, and writes down how each one ended.

    python job.py FOLDER PLAN

PLAN is a JSON list of pairs: a number of processes, and the checks to run on them. Imports take
most of the time, so they are made once, and every process is forked from them.

A check gathers what the ranks saw before it asserts, so that they fail together.
"""

import gc
import importlib
import json
import multiprocessing
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed.launcher import LaunchConfig, elastic_launch


def find(name):
    module, function = name.split(".")
    return getattr(importlib.import_module(f"tests.integrations.checks.{module}"), function)


def run_checks(folder, names):
    from tests.seeding import seed_generators  # Only `__main__` puts the tests on the path.

    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    report, failures = folder / f"{dist.get_rank()}-of-{dist.get_world_size()}.json", {}
    for name in names:
        try:
            seed_generators(dist.get_rank())
            find(name)(folder / name)
            failures[name] = ""
        except BaseException:  # `pytest.raises` fails with no Exception.
            failures[name] = traceback.format_exc()
        report.write_text(json.dumps(failures))
    # Only once the models are gone. If DDP is the last to hold a gloo group, freeing it can hang.
    gc.collect()
    dist.destroy_process_group()


def torchrun(processes, *arguments):
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        run_id="checks",
        max_restarts=0,
        start_method="fork",
    )
    elastic_launch(config, run_checks)(*arguments)


def main(folder, plan):
    gc.disable()  # Collecting garbage among the imports' objects would outlast most checks.
    for module in ("bert.modeling_bert", "llama.modeling_llama"):
        importlib.import_module(f"transformers.models.{module}")
    for _, names in plan:
        for name in names:
            find(name)
    gc.freeze()
    gc.enable()
    for processes, names in plan:
        launcher = multiprocessing.get_context("fork").Process(
            target=torchrun, args=(processes, folder, names)
        )
        launcher.start()
        launcher.join()


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
