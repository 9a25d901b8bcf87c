"""The C++ programs that are built beside the command."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.command.launchers import Mpirun

ROOT = Path(__file__).parents[3]


@pytest.fixture
def beside(command):
    return Path(shutil.which(command)).with_name


def output_of(program):
    return subprocess.run([program], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_the_embedding_example_runs(beside):
    assert output_of(beside("run_model")) == "y[0, 0] = 256\n"


def test_the_generating_example_gives_the_commands_tokens(beside, tilefuse):
    model = ROOT / "tests/command/exports/llama.onnx"
    lines = subprocess.check_output([beside("generate"), model], text=True).splitlines()
    assert [line[0] for line in lines] == list("0001011")
    for sequence, flags in enumerate(
        ["5,9,100,7 --max-new-tokens 4", "42 --max-new-tokens 3 --temperature 0.8 --seed 1"]
    ):
        alone = tilefuse("generate", model, "--prompt", *flags.split()).stdout
        assert [line[3:] for line in lines if line[0] == str(sequence)] == alone.strip().split(",")


def test_the_captured_all_reduce_runs_with_and_without_a_launcher(beside):
    def sums(text):
        return [line.rpartition(" = ")[2] for line in text.splitlines()]

    program = beside("captured_all_reduce")
    assert sums(output_of(program)) == ["10", "20", "30"]
    assert sums(Mpirun(program, ROOT)(3).stdout) == ["6", "12", "18"]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_captures_replay_under_mpirun(beside, tmp_path, ranks):
    result = Mpirun(beside("tilefuse_rank_tests"), tmp_path)(
        ranks, "--gtest_filter=*Replay*:Exchanges.*", "--gtest_color=no"
    )
    assert result.stdout.count("[       OK ] EachType/") == 6 * ranks
