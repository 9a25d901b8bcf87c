"""The command takes a checkpoint, from a folder or from the hub's cache, and `chat` keeps its plan."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import tilefuse
from tilefuse._repository import is_hub_name
from tilefuse.text import TextGenerator

from tests.python.byte_tokenizer import save_tokenizer
from tests.python.checkpoints.variants import (
    NEW_TOKENS,
    PROMPT,
    VARIANTS,
    recorded,
    write_chat_model,
    write_variant,
)
from tests.python.common import python

COMMIT = "1" * 40
ASK = "Hi", "--max-new-tokens", 8
EXACT = "--quantize", "none"
ABSENT = (
    *("adapter_config.json", "special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json"),
)


def reply_of(model):
    generator = tilefuse.Generator(tilefuse.compile(model), threads=1)
    return TextGenerator(generator).generate("Hi", max_new_tokens=8) + "\n"


@pytest.fixture
def environment(tmp_path):
    caches = {"HF_HUB_CACHE": str(tmp_path / "hub"), "TILEFUSE_CACHE": str(tmp_path / "cache")}
    return os.environ | caches | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}


@pytest.fixture
def run(tmp_path, environment):
    return lambda *words, status=0: python(
        "-m", "tilefuse", *words, status=status, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL
    )


@pytest.fixture
def cached(tmp_path):
    """Each cached plan, with the time when it was written."""
    return lambda: {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").glob("plans/*.plan")}


@pytest.fixture
def publish(tmp_path):
    """Puts a revision of some/model into the hub's cache, with a note of each file that it lacks."""

    def write(commit, seed):
        repository = tmp_path / "hub" / "models--some--model"
        for name in "refs", ".no_exist", f".no_exist/{commit}":
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        for name in ABSENT:
            (repository / ".no_exist" / commit / name).touch()
        return write_chat_model(repository / "snapshots" / commit, seed)

    return write


def test_what_counts_as_a_name_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "build").mkdir()
    assert all(map(is_hub_name, ["Qwen/Qwen2.5-0.5B", "openai/gpt-oss-20b"]))
    others = [
        "build/absent",
        "a/b.onnx",
        "a/b.PLAN",
        "model",
        "./a",
        "../a",
        "/a/b",
        "a/b/c",
        "a/b c",
        "a/b\n",
    ]
    assert not any(map(is_hub_name, [*others, tmp_path / "a" / "b"]))


def test_the_verbs_take_a_folder(run, tmp_path):
    write_variant(tmp_path / "model", "mixtral")
    (tmp_path / "2").mkdir()  # A flag's value is never taken for the model.
    prompt = "--prompt", ",".join(map(str, PROMPT)), "--max-new-tokens", NEW_TOKENS, "--json"
    run("compile", "--tensor-parallel", "2", "--explain", "model", "-o", "model.plan")
    for model in "model", "model.plan":
        [sequence] = json.loads(run("generate", model, *prompt)[0])["sequences"]
        assert sequence["tokens"] == recorded()["mixtral"]["tokens"]
    assert json.loads(run("inspect", "--json", "model")[0])["ranks"] == 1
    run("compile", "model", "-o", "model/model.safetensors", status=1)
    (tmp_path / "model" / "config.json").write_text(json.dumps(VARIANTS["mixtral"] | {"novel": 1}))
    assert re.fullmatch(r"tilefuse: error: .*'novel'.*\n", run("inspect", "model", status=1)[1])


def test_a_plan_stands_alone_and_can_be_compared_with_its_checkpoint(run, tmp_path):
    expected = reply_of(write_chat_model(tmp_path / "model"))
    (tmp_path / "text.txt").write_text("Some words to compare the two on.")
    run("compile", "model", "-o", "model.plan")
    assert "KL divergence" in run("compare", "model", "model.plan", "--samples", "text.txt")[0]
    shutil.rmtree(tmp_path / "model")
    assert run("chat", "model.plan", *ASK) == (expected, "")


def test_another_tokenizer_goes_into_the_plan(run, tmp_path):
    model, other = (
        write_chat_model(tmp_path / "model"),
        save_tokenizer(tmp_path / "other", chat_template="other"),
    )
    run("compile", "model", "--tokenizer", "other", "-o", "model.plan")
    for plan in tilefuse.Plan.load(tmp_path / "model.plan"), tilefuse.compile(model, tokenizer=other):
        assert plan.files["tokenizer_config.json"] == (other / "tokenizer_config.json").read_bytes()


def test_the_default_precision_is_the_first_that_diverges_little(run, tmp_path):
    write_chat_model(tmp_path / "calm", head_gain=0.1)
    write_chat_model(tmp_path / "sharp", head_gain=300)
    pattern = r"Precision: (.*) weights, (.*) activations, .* cache; KL divergence (.*)\n"
    calm = re.fullmatch(pattern, run("chat", "calm", *ASK)[1])
    assert calm.group(1, 2) == ("int8", "int8") and 0 < float(calm[3]) < 0.01
    report = run("chat", "sharp", *ASK)[1]
    sharp = re.search(pattern, report)
    assert report.startswith("Tried int8") and sharp[1] == "the checkpoint's own" and float(sharp[3]) < 0.01
    assert run("chat", "sharp", *ASK)[1] == sharp[0]
    assert re.fullmatch(pattern, run("chat", "sharp", *ASK, "--quantize", "int8")[1])[1] == "int8"
    rounding = re.fullmatch(pattern, run("chat", "calm", *ASK, "--activations", "bf16")[1])
    assert rounding.group(1, 2) == ("the checkpoint's own", "bf16")


def test_a_folder_is_compiled_again_when_it_changes_or_its_plan_is_damaged(run, cached, tmp_path):
    expected = reply_of(write_chat_model(tmp_path / "model"))
    assert run("chat", "model", *ASK, *EXACT)[0] == expected
    before = [plan] = cached()
    assert run("chat", tmp_path / "model", *ASK, *EXACT)[0] == expected and cached() == before

    content = bytearray(plan.read_bytes())
    content[len(content) // 2] ^= 1
    plan.write_bytes(content)
    printed, report = run("chat", "model", *ASK, *EXACT)
    assert printed == expected and report.startswith("Compiling again")

    changed = reply_of(write_chat_model(tmp_path / "model", seed=1))
    assert run("chat", "model", *ASK, *EXACT)[0] == changed != expected and list(cached()) == [plan]


def test_a_name_on_the_hub_keeps_its_plan_until_a_flag_asks(run, publish, tmp_path):
    first = reply_of(publish(COMMIT, 0))
    assert run("chat", "some/model", *ASK, *EXACT)[0] == first
    second = reply_of(publish("2" * 40, 1))
    assert run("chat", "some/model", *ASK, *EXACT)[0] == first != second
    assert run("chat", "some/model", *ASK, *EXACT, "--refresh")[0] == second
    assert run("chat", "some/model", *ASK, *EXACT, "--revision", COMMIT)[0] == first
    shutil.rmtree(tmp_path / "hub")
    assert run("chat", "some/model", *ASK, *EXACT)[0] == second
    assert "out of reach" in run("chat", "other/model", *ASK, status=1)[1]


def test_two_processes_at_once(environment, cached, tmp_path):
    expected = reply_of(write_chat_model(tmp_path / "model"))
    words = [sys.executable, "-m", "tilefuse.chat", tmp_path / "model", *map(str, ASK), *EXACT]
    processes = [subprocess.Popen(words, env=environment, stdout=subprocess.PIPE) for _ in range(2)]
    assert [process.communicate(timeout=120)[0].decode() for process in processes] == [expected] * 2
    assert len(cached()) == 1


def test_a_cache_that_cannot_be_written(run, tmp_path):
    (tmp_path / "cache").touch()
    printed, report = run("chat", write_chat_model(tmp_path / "model"), *ASK, *EXACT)
    assert printed == reply_of(tmp_path / "model") and "not cached" in report
