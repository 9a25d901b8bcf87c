"""`tilefuse chat MODEL [PROMPT]` prints a model's replies as they come."""

from __future__ import annotations

import argparse
import io
import os
import select
import signal
import stat
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from tilefuse import Error, Generator, GeneratorStatistics
from tilefuse._models import add_model_flags, open_model
from tilefuse._terminal import errors_as_lines, note, printable

if TYPE_CHECKING:
    from tilefuse._conversation import Conversation

__all__: list[str] = []

_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_SAMPLING = "temperature", "top_k", "top_p", "min_p", *_PENALTIES, "seed"
_PATIENCE_SECONDS = 2


def _parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tilefuse chat",
        description="Talk to a model. One without a chat template continues the text instead.",
        allow_abbrev=False,  # A later flag could make an abbreviation ambiguous.
    )
    add_model_flags(parser)
    add = parser.add_argument
    add(
        "prompt",
        metavar="PROMPT",
        nargs="?",
        help="piped input follows it; with neither, the chat is interactive",
    )
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", metavar="N", type=int, help="default: as many as the context has room for")
    add("--temperature", metavar="X", type=float, help="0 takes the likeliest token; default: the model's")
    add("--top-k", metavar="N", type=int, help="draw only from the N likeliest tokens")
    add("--top-p", metavar="X", type=float, help="and from the fewest that hold this share")
    add("--min-p", metavar="X", type=float, help="and from those at least X times as likely as the first")
    add("--repetition-penalty", metavar="X", type=float, help="above 1, it discourages tokens that occurred")
    add("--presence-penalty", metavar="X", type=float, help="taken from the logit of a token in the reply")
    add("--frequency-penalty", metavar="X", type=float, help="the same, for each time that it occurred")
    add("--seed", metavar="N", type=int, help="default: a fresh one, shown on standard error")
    add("--speculate", metavar="K", type=int, default=0, help="guess up to K tokens a step from repeats")
    add("--threads", metavar="N", type=int, help="for each rank; by default the cores are shared out")
    add("--statistics", action="store_true", help="after each reply, show its counts of tokens and its speed")
    # Before Python 3.12, an optional positional that follows a flag is left over.
    arguments, rest = parser.parse_known_args(words)
    parser = argparse.ArgumentParser(
        parser.prog, parser.format_usage().removeprefix("usage: "), add_help=False
    )
    if arguments.prompt is None:
        parser.add_argument("prompt", nargs="?")
    return parser.parse_args(rest, arguments)


def _with_piped_text(prompt: str | None) -> str | None:
    """None means that a user is at the terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return prompt
    mode = os.fstat(sys.stdin.fileno()).st_mode
    if prompt is not None and not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return prompt
    if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
        note("Waiting for standard input to end; give it </dev/null if it is not meant as part of the prompt")
    piped = sys.stdin.buffer.read().decode(errors="replace").rstrip("\n")
    if prompt is None and not piped:
        raise Error("invalid_argument", "there is no PROMPT, and standard input is empty")
    return "\n\n".join(part for part in (prompt, piped) if part)


def _work_between(before: GeneratorStatistics, after: GeneratorStatistics) -> str:
    work = {name: value - getattr(before, name) for name, value in vars(after).items()}
    rate = work["decoded_tokens"] / (work["decode_seconds"] or 1)
    read = f"{work['prompt_tokens']} read in {work['prompt_seconds']:.2f} s"
    written = f"{work['decoded_tokens'] + 1} written at {rate:.0f} a second"
    return f"Tokens: {work['cached_tokens']} from the cache, {read}, {written}"


def _print_reply(text: str, talk: Conversation, generator: Generator, arguments: argparse.Namespace) -> None:
    options = {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
    before, is_terminal = generator.statistics(), sys.stdout.isatty()
    with closing(talk.reply(text, arguments.max_new_tokens, **options)) as pieces:
        for piece in pieces:
            print(printable(piece) if is_terminal else piece, end="", flush=True)
    print(flush=True)
    if piece.finish == "length" and arguments.max_new_tokens is None:
        note(f"The reply ends here, since the context of {generator.context_length} tokens is full")
    if arguments.statistics:
        note(_work_between(before, generator.statistics()))
    if arguments.seed is None and piece.seed is not None:
        note(f"The reply was sampled with --seed {piece.seed}")


def _interact(talk: Conversation, generator: Generator, arguments: argparse.Namespace) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (It gives `input` line editing and a history.)

    note("Ctrl-C stops a reply, /clear starts anew, and Ctrl-D or /exit ends the chat")
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            text = input("> " if sys.stdout.isatty() else "")
            if text.strip() == "/exit":
                return
            if text.strip() == "/clear":
                talk.clear()
            elif text.strip():
                _print_reply(text, talk, generator, arguments)
        except KeyboardInterrupt:
            print(flush=True)
        except EOFError:
            note("")
            return
        except Error as error:
            if error.kind != "invalid_argument":
                raise
            note(f"tilefuse: error: {error}")


def main(words: Sequence[str] | None = None, *, joins_pipe: bool = True) -> None:
    """Without `joins_pipe`, standard input is read only if there is no PROMPT."""
    arguments = _parse_arguments(words)
    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until there is a reply to stop, Ctrl-C ends the program.
    with errors_as_lines():
        # Here, so that a missing package is reported like any error.
        from tilefuse._conversation import Conversation
        from tilefuse.text import TextGenerator

        prompt = arguments.prompt
        if joins_pipe or prompt is None:
            prompt = _with_piped_text(prompt)
        generator = Generator(open_model(arguments), threads=arguments.threads, speculate=arguments.speculate)
        model = TextGenerator(generator, arguments.tokenizer)
        talk = Conversation(model, generator.context_length, arguments.system)
        # It ends quietly once its reader has gone. Any sooner, a broken download would end it so too.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        if prompt is not None:
            _print_reply(prompt, talk, generator, arguments)
        else:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _interact(talk, generator, arguments)


if __name__ == "__main__":
    main(joins_pipe=False)
