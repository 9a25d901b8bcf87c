import shutil
import subprocess
from pathlib import Path


def test_the_embedding_example_runs(command):
    program = Path(shutil.which(command)).with_name("run_model")
    result = subprocess.run(
        [program], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    assert result.stdout == "y[0, 0] = 256\n"
