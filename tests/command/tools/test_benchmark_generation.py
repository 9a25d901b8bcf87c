"""The benchmark's generators: their judge, their limits and the files that they keep."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

import pytest
from tilefuse.checkpoints import Checkpoint

from bench.contenders import Stage
from bench.generation import models, work
from bench.generation.contenders import Job, TilefuseGenerator
from bench.generation.shapes import CONFIGS
from bench.generation.store import kept


def test_files_are_written_again_for_another_recipe_or_after_an_interruption(tmp_path: Path) -> None:
    def names_after(recipe: str, name: str) -> set[str]:
        folder = kept(tmp_path / "model", recipe, lambda folder: (folder / name).touch())
        return {file.name for file in folder.iterdir()} - {"stamp"}

    assert names_after("a", "first") == names_after("a", "second") == {"first"}
    assert names_after("b", "third") == {"third"}
    with pytest.raises(FileNotFoundError):
        names_after("c", "no/such/folder")
    assert names_after("c", "fourth") == {"fourth"}


def test_the_limits_count_the_work_of_qwen3_4b(tmp_path: Path) -> None:
    whole = CONFIGS["qwen3-4b"] | {"num_hidden_layers": 36, "vocab_size": 151936}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    decoder = Checkpoint(tmp_path).decoder
    layer = 2560 * (4096 + 1024 + 1024 + 4096 + 3 * 9728)
    assert work.weight_bytes(decoder) == (36 * layer + 151936 * 2560) * 4.5 / 8
    assert work.cache_bytes(decoder, 10) == 10 * 144 * 1024
    # The three tokens attend to one, two and three positions.
    assert 3 * work.prefill_multiply_adds(decoder, 3) == 35 * (3 * layer + 6 * 2 * 4096) + 3 * 2048 * 2560


def test_only_a_run_with_the_right_tokens_counts(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    sizes = {"num_hidden_layers": 3, "full_attn_idxs": [1], "vocab_size": 4096, "hidden_size": 256}
    monkeypatch.setitem(CONFIGS, "small", CONFIGS["lfm2-350m"] | sizes | {"block_ff_dim": 768})
    monkeypatch.setattr(models, "STORE", tmp_path)
    model = models.RandomModel("small")
    ours, other = (TilefuseGenerator(Job(model, partial(model.prompt, length))) for length in (16, 17))
    with Stage(1) as stage:
        command = ours.set_up(stage)
        assert ours.report(command, 0)["decode_seconds_per_token"] > 0
        with pytest.raises(SystemExit, match="short of float32's best logit"):
            other.report(command, 0)
        with pytest.raises(SystemExit, match=r"it gave \[64, 64\] tokens"):
            ours.report([*command, "--prompt", "1,2"], 0)
