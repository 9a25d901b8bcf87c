"""`python -m tilefuse.chat`."""

import os
import signal
import subprocess
import sys

import pytest

from tests.python.byte_tokenizer import BOS, TEMPLATE, save_tokenizer, text_of
from tests.python.common import python

CHAT = ["-m", "tilefuse.chat", "decoder.plan"]


@pytest.fixture
def chat(decoder, tmp_path):
    decoder.save(tmp_path / "decoder.plan")
    save_tokenizer(tmp_path / "bytes", chat_template=TEMPLATE)

    def run(*words, status=0, **variables):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache"), "PYTHONUTF8": "1"}
        return python(*CHAT, *words, status=status, cwd=tmp_path, env=os.environ | offline | variables)

    return run


def test_it_prints_only_the_reply(chat, greedy):
    flags = ["--system", "Be brief", "--max-new-tokens", 12, "--speculate", 2, "--threads", 1]
    reply = text_of(greedy([BOS, *b"s:Be brief;u:Hi;a:"], 12))
    assert chat("--tokenizer", "bytes", "Hi", *flags) == (reply + "\n", "")


def test_sampling_flags_and_a_terminal_without_unicode(chat, generator):
    options = {"max_new_tokens": 30, "temperature": 0.5, "top_k": 40, "top_p": 0.6, "seed": 9}
    reply = text_of(generator.generate([[BOS, *b"u:Hi;a:"]], **options)[0].tokens)
    assert not reply.isascii()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    printed, _ = chat("--tokenizer", "bytes/tokenizer.json", "Hi", *flags, PYTHONIOENCODING="ascii")
    assert printed == reply.encode("ascii", "replace").decode() + "\n"


def test_a_fresh_seed_is_reported_and_repeats_the_reply(chat):
    words = "--tokenizer", "bytes", "Hi", "--max-new-tokens", 30, "--temperature", 5
    printed, report = chat(*words)
    assert chat(*words, *report.split()[-2:]) == (printed, "")


def test_a_name_on_the_hub_works_from_its_cache(chat, greedy, tmp_path):
    repository, commit = tmp_path / "cache" / "models--some--model", "0" * 40
    save_tokenizer(repository / "snapshots" / commit, chat_template=TEMPLATE)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    printed, _ = chat("--tokenizer", "some/model", "Hi", "--max-new-tokens", 12)
    assert printed == text_of(greedy([BOS, *b"u:Hi;a:"], 12)) + "\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokenizer", "./absent"], "'./absent' does not exist"),
        (["--tokenizer", "some/model"], "no tokenizer.json"),
        (["--tokenizer", "no such/name/at all"], "is no folder"),
        (["--tokenizer", "bytes", "--seed", -1], "seed is -1"),
        (["--tokenizer", "bytes", "--threads", -1], "threads is -1"),
        (["--tokenizer", "bytes", "--speculate", -1], "-1"),
        (["--tokenizer", "bytes", "--max-new-tokens", 10**7], "10000000"),
    ],
)
def test_an_error_is_one_line(chat, flags, message):
    printed, errors = chat("Hi", *flags, status=1)
    [line] = errors.splitlines()
    assert not printed and line.startswith("tilefuse: error: ") and message in line


def test_a_missing_package_is_named():
    code = "import runpy, sys; sys.modules['tokenizers'] = None\n"
    code += "runpy.run_module('tilefuse.chat', run_name='__main__')"
    _, errors = python("-c", code, "decoder.plan", "--tokenizer", "bytes", "Hi", status=1)
    assert errors == "tilefuse: error: this needs the Python package 'tokenizers', which is not installed\n"


@pytest.mark.usefixtures("chat")
def test_it_ends_quietly_when_its_reader_has_gone(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, *CHAT, "--tokenizer", "bytes", "Hi"]
    result = subprocess.run(words, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")
