import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tilefuse

ROOT = Path(__file__).parents[2]
EXPORTS = ROOT / "tests" / "command" / "exports"
DECODER = EXPORTS / "llama.onnx"


@contextlib.contextmanager
def raises(kind, pattern):
    with pytest.raises(tilefuse.Error, match=pattern) as caught:
        yield
    assert caught.value.kind == kind


def python(*words, status=0, **options):
    words = [sys.executable, *map(str, words)]
    result = subprocess.run(words, capture_output=True, timeout=300, check=False, **options)
    assert result.returncode == status, result.stderr.decode()
    return result.stdout.decode(), result.stderr.decode()


def run_documented_examples(folder):
    """Runs docs/python.md in a folder that has its decoder. Gives what the code and the command print."""
    page = (ROOT / "docs" / "python.md").read_text()
    (folder / "models").symlink_to(ROOT / "models")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    [command] = re.findall(r"\./dev exec python (-m tilefuse\.chat .*)", page)
    return python("-c", code, cwd=folder)[0], python(*shlex.split(command), cwd=folder)[0]
