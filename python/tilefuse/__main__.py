"""The `tilefuse` command."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the command would inherit.
    os.execv(Path(__file__).parent / "bin" / "tilefuse", ["tilefuse", *sys.argv[1:]])


if __name__ == "__main__":
    main()
