"""Measures how much of a plan's file each rank copies into its memory."""

from __future__ import annotations

import re
import subprocess
import time
from pathlib import Path

from bench.contenders import Stage
from bench.ranks import TwoRanks


def bytes_read_by_ranks(contender: TwoRanks, stage: Stage) -> list[int]:
    """All that each rank reads from files, which is little more than its weights."""
    peaks: dict[int, int] = {}
    command = [*contender.set_up(stage), "--seconds", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as mpirun:
        while mpirun.poll() is None:
            for rank in children(mpirun.pid):
                if size := bytes_read(rank):
                    peaks[rank] = max(size, peaks.get(rank, 0))
            time.sleep(0.1)
    if mpirun.returncode:
        raise subprocess.CalledProcessError(mpirun.returncode, command)
    return [peaks[rank] for rank in sorted(peaks)]


def children(parent: int) -> list[int]:
    return [
        int(word)
        for task in Path(f"/proc/{parent}/task").iterdir()
        for word in read(task / "children").split()
    ]


def bytes_read(process: int) -> int:
    return sum(map(int, re.findall(r"rchar: (\d+)", read(Path(f"/proc/{process}/io")))))


def read(file: Path) -> str:
    """A process or thread may end at any time, and take its files with it."""
    try:
        return file.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""
