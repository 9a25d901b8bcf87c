"""examples/ as a user's project, outside the checkout."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Examples:
    """`environment` decides the compiler."""

    def __init__(self, prefix, folder, environment):
        self.folder, self.environment = folder, environment
        for name in ("examples", "models"):
            shutil.copytree(ROOT / name, folder / name)
        self.run("cmake", "-S", "examples", "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}")
        self.run("cmake", "--build", "out", "--parallel", "2")

    def run(self, *words):
        result = subprocess.run(
            words, cwd=self.folder, env=self.environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def check_with(self, command):
        assert self.run("out/run_model") == self.run("out/run_model_in_c") == "y[0, 0] = 256\n"
        self.run(command, "compile", "models/matmul_leaky_relu.onnxtxt", "-o", "model.plan")
        assert self.run("out/run_plan", "model.plan") == "y starts with 256\n"
        gate = ["models/gate.onnxtxt", "--plugin", "out/libgate_plugin.so"]
        assert "example.Gate" in self.run(command, "inspect", *gate)
        self.run(command, "bench", *gate, "--seconds", "0")
