"""`tilefuse chat` with a plan or an ONNX file. checkpoints/test_commands.py has checkpoints."""

import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
import tilefuse
from tilefuse._terminal import printable

from tests.python.byte_tokenizer import BOS, TEMPLATE, save_tokenizer, text_of
from tests.python.checkpoints.variants import write_chat_model
from tests.python.common import DECODER, python

CHAT = ["-m", "tilefuse.chat", "decoder.plan"]
COMMAND = ["-m", "tilefuse", "chat", "decoder.plan", "--tokenizer", "bytes"]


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
        (["--tokenizer", "bytes", "--quantize", "int8"], "is a plan already"),
        (["--tokenizer", "bytes", "--revision", "main"], "--revision"),
        ([], "tokenizer"),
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


@pytest.mark.usefixtures("chat")
@pytest.mark.parametrize(("words", "asked"), [([], b"piped"), (["Hi"], b"Hi\n\npiped")])
def test_it_reads_a_pipe(greedy, tmp_path, words, asked):
    printed, _ = python(*COMMAND, *words, "--max-new-tokens", 12, input=b"piped\n", cwd=tmp_path)
    assert printed == text_of(greedy([BOS, *b"u:", *asked, *b";a:"], 12)) + "\n"


@pytest.mark.usefixtures("chat")
def test_prompts_that_are_empty_or_too_long(generator, tmp_path):
    assert "no PROMPT" in python(*COMMAND, input=b"", cwd=tmp_path, status=1)[1]
    _, errors = python(*COMMAND, input=b"x" * generator.context_length, cwd=tmp_path, status=1)
    assert f"context holds {generator.context_length}" in errors


@pytest.mark.usefixtures("chat")
def test_an_onnx_file_is_compiled(greedy, tmp_path):
    printed, _ = python(
        *CHAT[:2], DECODER, "--tokenizer", "bytes", "Hi", "--max-new-tokens", 12, cwd=tmp_path
    )
    assert printed == text_of(greedy([BOS, *b"u:Hi;a:"], 12)) + "\n"


class Terminal:
    """The command, as a user sees it."""

    def __init__(self, folder, *words):
        self._screen, inner = pty.openpty()
        environment = os.environ | {"TERM": "dumb", "PYTHONUTF8": "1"}
        words, streams = (
            [sys.executable, *COMMAND, *words],
            dict.fromkeys(["stdin", "stdout", "stderr"], inner),
        )
        self.process = subprocess.Popen(words, cwd=folder, env=environment, **streams)
        os.close(inner)

    def until(self, ending):
        shown = b""
        while not re.search(ending, shown):
            assert select.select([self._screen], [], [], 60)[0], shown
            shown += os.read(self._screen, 4096)
        return shown.decode(errors="replace").replace("\r\n", "\n")

    def type(self, line, until=rb"\n> $"):
        os.write(self._screen, line.encode() + b"\n")
        return self.until(until).partition("\n")[2]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


@pytest.fixture
def terminal(chat, tmp_path, request):
    def start(*words):
        terminal = Terminal(tmp_path, *words)
        request.addfinalizer(terminal.close)
        terminal.until(rb"\n> $")
        return terminal

    return start


def test_a_conversation_keeps_its_turns_and_their_cache(terminal, greedy):
    question = "What is the first of my questions?"
    first = [BOS, *f"u:{question};a:".encode()]
    reply = text_of(greedy(first, 8))
    second = text_of(greedy([*first, *f"{reply};u:And?;a:".encode()], 8))
    user = terminal("--max-new-tokens", "8", "--statistics")
    assert user.type(question).startswith(printable(reply) + "\nTokens: 0 from the cache")
    shown = user.type("And?")
    assert shown.startswith(printable(second) + "\n")
    assert int(re.search(r"(\d+) from the cache", shown)[1]) >= 32
    user.type("/clear")
    assert user.type(question).startswith(printable(reply) + "\n")
    user.type("/exit", until=b"\n")
    assert user.process.wait(60) == 0


def test_a_reply_cannot_control_the_terminal(terminal, generator):
    options = {"max_new_tokens": 60, "temperature": 50, "seed": 1}
    reply = text_of(generator.generate([[BOS, *b"u:Hi;a:"]], **options)[0].tokens)
    controls = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
    shown = terminal(*(f"--{name.replace('_', '-')}={value}" for name, value in options.items())).type("Hi")
    assert controls.search(reply) and not controls.search(shown)
    assert printable("\x1b[2J\x9b\ta\n") == "\\x1b[2J\\x9b\ta\n"


def test_ctrl_c_stops_a_reply_and_not_the_chat(terminal):
    user = terminal()
    user.type("Hi", until=rb"Hi\r\n[\s\S]{4}")
    user.process.send_signal(signal.SIGINT)
    assert "context" not in user.until(rb"\n> $")
    user.type("/clear")
    user.type("\x04", until=b"\n")
    assert user.process.wait(60) == 0


def test_a_full_context_drops_the_oldest_turns(terminal, tmp_path):
    tilefuse.compile(write_chat_model(tmp_path / "model")).save(tmp_path / "decoder.plan")
    user = terminal("--max-new-tokens", "8")
    alone = user.type("y" * 130)
    assert "forgotten" not in alone
    assert (
        user.type("y" * 130) == f"The context of 256 tokens is full, so the oldest turn is forgotten\n{alone}"
    )
    assert "context holds 256" in user.type("z" * 256)
    _, errors = python(*COMMAND, input=b"z" * 245, cwd=tmp_path)
    assert errors == "The reply ends here, since the context of 256 tokens is full\n"
