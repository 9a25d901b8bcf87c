"""More of what tests/real puts to ONNX Runtime with and without the plugin."""

import subprocess
import sys

import pytest

from tools.environment import ROOT, ensure_peers


@pytest.mark.parametrize("trials", ["nodes 2 2", "variants 20 400", "graphs 200 3000"])
def test_the_plugin_keeps_the_hosts_answers(trials):
    ensure_peers()
    subprocess.run([sys.executable, "-m", "tests.differential.hosted", *trials.split()], cwd=ROOT, check=True)
