import gc
import multiprocessing
import os
import threading
import time

import pytest
from hypothesis import settings

from tests.seeding import seed_generators

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Otherwise Python 3.14 and macOS import torch anew in each of hundreds of workers. The tests of
# other start methods name them.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True, scope="session")
def quiet_surroundings(tmp_path_factory):
    """No test may depend on, or talk to, anything that the user has set up."""
    with pytest.MonkeyPatch.context() as patch:
        launchers = [n for n in os.environ if n.startswith(("SLURM_", "OMPI_", "PMI", "MV2_"))]
        for name in ("RANK", "WORLD_SIZE", *launchers):
            patch.delenv(name, raising=False)
        patch.setenv("SHARDFMT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def seeded():
    seed_generators(0)


def threads_that_stay():
    """The names of shardfmt's threads that do not end by themselves, whoever started them."""

    def running():
        return [thread for thread in threading.enumerate() if thread.name.startswith("shardfmt")]

    start, has_collected = time.monotonic(), False
    while running() and time.monotonic() < start + 20:
        if not has_collected and time.monotonic() > start + 0.5:
            gc.collect()  # An error's traceback may be all that still holds an iterator.
            has_collected = True
        time.sleep(0.005)
    left = running()
    for thread in left:  # So that the tests after this one are not blamed too.
        if hasattr(thread, "activity"):
            thread.activity.cancel()
    return [thread.name for thread in left]


@pytest.fixture(autouse=True)
def no_leaked_threads():
    """It is set up first, so it looks once the test's own fixtures are gone."""
    yield
    assert threads_that_stay() == []
