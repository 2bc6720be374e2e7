"""Parts that make one version together, written by processes that never talk to each other."""

import os
import warnings

import msgspec

from shardfmt import options
from shardfmt.errors import NotFoundError, StorageError, UsageError
from shardfmt.format import pending
from shardfmt.format.combine import combine
from shardfmt.format.manifest import Manifest, encode_manifest
from shardfmt.format.pending import PartGroup
from shardfmt.format.versions import read_sealed
from shardfmt.storage.ahead import map_ahead
from shardfmt.storage.store import Store


def job_of(
    version: str | None, part: int, count: int, attempt: str | int | None
) -> PartGroup | None:
    """From a user's arguments. A writer that is the only part needs no job."""
    if options.whole("part", part, 0) >= options.whole("parts", count):
        raise UsageError(f"There is no part {part} of {count}. Parts start at 0.")
    if count == 1:
        return None
    if attempt is None and not (attempt := _launcher_attempt()):
        warnings.warn(
            "No launcher identifies this run, so parts left by a dead one could be mixed in. "
            "Pass attempt=, the same for all parts and new for each restart.",
            stacklevel=3,
        )
    return PartGroup(version, str(attempt), int(count))


def _launcher_attempt() -> str:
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


def reopen_part(store: Store, job: PartGroup, part: int, is_repeatable: bool) -> None:
    """If a part is being run again, its earlier result no longer counts."""
    if not is_repeatable and store.exists(job.record(part)):
        raise StorageError(
            f"Part {part} of an append to {store.location} is still waiting for the others.\n"
            "Give each append a version name, to tell a new one from a part that is run again."
        )
    store.delete(job.record(part))


def record_part(store: Store, job: PartGroup, part: int, manifest: Manifest) -> None:
    noted = msgspec.structs.replace(
        manifest, made_with=manifest.made_with | {"attempt": job.attempt}
    )
    store.put(job.record(part), encode_manifest(noted))


def gather_parts(store: Store, job: PartGroup) -> Manifest | None:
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


def clear_parts(store: Store, job: PartGroup) -> None:
    store.delete_all([job.record(part) for part in range(job.parts)])
