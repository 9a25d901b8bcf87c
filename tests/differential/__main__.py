"""Tries a range of seeds: ./dev exec python -m tests.differential 0 20000"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.differential.trial import verdicts_on

BATCH = 10


def try_seeds(seeds):
    with tempfile.TemporaryDirectory() as folder:
        return verdicts_on(seeds, "tilefuse", Path(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    seeds, failures = range(arguments.first, arguments.first + arguments.count), 0
    with ProcessPoolExecutor() as pool:
        for verdicts in pool.map(try_seeds, (seeds[i : i + BATCH] for i in range(0, len(seeds), BATCH))):
            failures += len(verdicts)
            print(*verdicts, sep="\n", end="\n" if verdicts else "", flush=True)
    print(f"{failures} of {len(seeds)} failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
