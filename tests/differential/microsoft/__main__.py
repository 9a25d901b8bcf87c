"""Compares random nodes of com.microsoft with ONNX Runtime.

./dev exec python -m tests.differential.microsoft 0 200
"""

import argparse
import sys

from tests.differential.microsoft import GENERATORS, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("operators", nargs="*", help="by default all")
    arguments = parser.parse_args()
    seeds, operators = (
        range(arguments.first, arguments.first + arguments.count),
        arguments.operators or GENERATORS,
    )
    found = [failure for operator in operators for failure in failures(operator, seeds)]
    print(*found, f"{len(found)} of {len(seeds) * len(operators)} failed", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
