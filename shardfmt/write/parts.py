"""Parts that make one version together, written by processes that never talk to each other."""

import os

import msgspec

from shardfmt.errors import NotFoundError
from shardfmt.format import pending
from shardfmt.format.combine import combine
from shardfmt.format.manifest import Manifest, encode_manifest
from shardfmt.format.pending import Job
from shardfmt.format.versions import read_sealed
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store


def launcher_attempt() -> str:
    """What torchrun and Slurm say of this run and restart. It is the same on all ranks."""
    get, facts = os.environ.get, []
    if array := get(
        "SLURM_ARRAY_JOB_ID"
    ):  # Its tasks are jobs of their own, with their own restarts.
        facts.append(f"slurm-{array}")
    elif job := get("SLURM_JOB_ID"):
        facts.append(f"slurm-{job}.{get('SLURM_STEP_ID', '')}-{get('SLURM_RESTART_COUNT', '0')}")
    if run := get("TORCHELASTIC_RUN_ID"):
        facts.append(f"torchrun-{run}-{get('TORCHELASTIC_RESTART_COUNT', '0')}")
    return "+".join(facts)


def record_part(store: Store, job: Job, part: int, manifest: Manifest) -> None:
    noted = msgspec.structs.replace(
        manifest, made_with=manifest.made_with | {"attempt": job.attempt}
    )
    store.put(job.record(part), encode_manifest(noted))


def gather_parts(store: Store, job: Job) -> Manifest | None:
    """The whole, if every part has closed and nobody has committed and cleared them yet."""
    names = [job.record(part) for part in range(job.parts)]
    folder = f"{pending.PARTS}/{job.folder}"
    if not {f"{folder}/{name}" for name in store.child(folder).files()}.issuperset(names):
        return None
    try:
        records = list(map_ahead(lambda name: read_sealed(store, name), names, store.is_remote))
    except NotFoundError:
        return None
    whole = combine({f"Part {part} of {store.location}": r for part, r in enumerate(records) if r})
    del whole.made_with["attempt"]
    return whole


def clear_parts(store: Store, job: Job) -> None:
    store.delete_all([job.record(part) for part in range(job.parts)])
