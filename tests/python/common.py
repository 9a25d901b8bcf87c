import contextlib
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import tilefuse

ROOT = Path(__file__).parents[2]
EXPORTS = ROOT / "tests" / "command" / "exports"
DECODER = EXPORTS / "llama.onnx"


def parsed(graph):
    """From ONNX's text syntax, given from the inputs on."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> model {graph}')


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
