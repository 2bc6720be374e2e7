import multiprocessing
import threading
import time

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Otherwise Python 3.14 and macOS import torch anew in each of hundreds of workers. The tests of
# other start methods name them.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True, scope="session")
def quiet_surroundings():
    """No test may depend on, or talk to, anything that the user has set up."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RANK", "WORLD_SIZE"):
            patch.delenv(name, raising=False)
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture
def no_leaked_threads():
    earlier = set(threading.enumerate())
    yield

    def ours():
        started = set(threading.enumerate()) - earlier
        return [thread.name for thread in started if thread.name.startswith("shardfmt")]

    deadline = time.monotonic() + 20
    while ours() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert ours() == []
