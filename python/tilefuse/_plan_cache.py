"""Keeps compiled checkpoints in the user's cache folder."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from tilefuse import _native
from tilefuse._error import Error
from tilefuse._plan import Plan
from tilefuse._terminal import note

_LONGEST_LABEL = 64


def cache_folder() -> Path:
    if own := os.environ.get("TILEFUSE_CACHE"):
        return Path(own)
    shared = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (shared if shared.is_absolute() else Path("~/.cache").expanduser()) / "tilefuse"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Record:
    """What a cached plan was made from."""

    stamp: str  # It changes with the checkpoint's files.
    precision: str
    is_complete: bool  # False if the hub could not be asked for files that its cache lacks.
    version: str = _native.version


class CachedPlan:
    """The one place for a request. A newer revision or release takes it over, so no stale plans pile up."""

    def __init__(self, label: str, request: object) -> None:
        stem = re.sub(r"[^\w-]", "_", label, flags=re.ASCII)[-_LONGEST_LABEL:] + "-" + digest(request)
        self._plan, self._record, self._lock = (
            cache_folder() / "plans" / f"{stem}.{suffix}" for suffix in ("plan", "json", "lock")
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A second process waits here, and then finds the first one's plan."""
        with ExitStack() as stack:
            try:
                self._lock.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(self._lock.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                note("Waiting for another process that is preparing this model")
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:
                pass  # A cache that cannot be written can still be read, and `store` reports on it.
            yield

    def record(self) -> Record | None:
        try:
            record = Record(**json.loads(self._record.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
        return record if record.version == _native.version else None

    def load(self) -> Plan | None:
        try:
            return Plan.load(self._plan, verify_weights=True)
        except Error as error:
            if error.kind == "out_of_memory":
                raise
            note(f"Compiling again, since the cached plan cannot be used: {error}")
            return None

    def store(self, plan: Plan, record: Record) -> None:
        try:
            self._record.unlink(missing_ok=True)  # An interruption must not leave it with another plan.
            plan.save(self._plan)
            self._record.write_text(json.dumps(asdict(record)))
        except (Error, OSError) as error:
            note(f"The plan is not cached: {error}")
