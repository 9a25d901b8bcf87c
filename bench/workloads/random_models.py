"""Keeps the random checkpoints and their GGUF files from run to run, since they take gigabytes."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from tilefuse.checkpoints import Checkpoint

from bench.workloads import checkpoint_gguf, decoders, random_checkpoints
from tools.environment import BUILD, announce


def digest_of_writers() -> str:
    sources = (
        Path(str(module.__file__)).read_bytes() for module in (random_checkpoints, checkpoint_gguf, decoders)
    )
    return hashlib.sha256(b"".join(sources)).hexdigest()


@dataclass(frozen=True)
class RandomModel:
    name: str  # Of its config.

    def folder(self) -> Path:
        """It is written again whenever the code that writes it has changed."""
        folder = BUILD / "random-models" / self.name
        stamp, digest = folder / "stamp", digest_of_writers()
        if not (stamp.exists() and stamp.read_text() == digest):
            announce(f"Writing {folder}")
            folder.mkdir(parents=True, exist_ok=True)
            stamp.unlink(missing_ok=True)
            random_checkpoints.write_checkpoint(self.name, folder)
            model_type = random_checkpoints.CONFIGS[self.name]["model_type"]
            checkpoint_gguf.write_gguf(Checkpoint(folder), model_type, folder / "model.gguf")
            stamp.write_text(digest)
        return folder

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.folder())

    def gguf(self) -> Path:
        return self.folder() / "model.gguf"
