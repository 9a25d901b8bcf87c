"""`python -m tilefuse.chat PLAN --tokenizer NAME "a prompt"` prints a model's reply as it comes."""

from __future__ import annotations

import argparse
import io
import signal
import sys

from tilefuse import Error, Generator, Plan

__all__: list[str] = []


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tilefuse.chat",
        description="Print a model's reply to a prompt, or without a chat template its continuation.",
        allow_abbrev=False,  # A later flag could make an abbreviation ambiguous.
    )
    add = parser.add_argument
    add("plan", metavar="PLAN", help="a plan that was compiled with --paged-kv")
    add("prompt", metavar="PROMPT")
    add("--tokenizer", metavar="NAME", required=True, help="a name on the hub, a folder or a tokenizer.json")
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", metavar="N", type=int, help="default: 256, or as many as there is room for")
    add("--temperature", metavar="X", type=float, help="0 takes the likeliest token; default: the model's")
    add("--top-k", metavar="N", type=int, help="draw only from the N likeliest tokens")
    add("--top-p", metavar="X", type=float, help="and from the fewest that hold this share")
    add("--seed", metavar="N", type=int, help="default: a fresh one, shown on standard error")
    add("--speculate", metavar="K", type=int, default=0, help="guess up to K tokens a step from repeats")
    add("--threads", metavar="N", type=int, help="for each rank; by default the cores are shared out")
    return parser.parse_args()


def _print_reply(arguments: argparse.Namespace) -> None:
    from tilefuse.text import TextGenerator  # Here, so that a missing package is reported like any error.

    generator = Generator(Plan.load(arguments.plan), threads=arguments.threads, speculate=arguments.speculate)
    prompt = arguments.prompt
    if arguments.system is not None:
        prompt = [{"role": "system", "content": arguments.system}, {"role": "user", "content": prompt}]
    model = TextGenerator(generator, arguments.tokenizer)
    # It ends quietly once its reader has gone. Any sooner, a download's broken connection would end it too.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for piece in model.stream(
        prompt,
        max_new_tokens=arguments.max_new_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
    ):
        print(piece, end="", flush=True)
    print(flush=True)
    if arguments.seed is None and piece.seed is not None:
        print(f"The reply was sampled with --seed {piece.seed}", file=sys.stderr)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        _print_reply(_parse_arguments())
    except ModuleNotFoundError as error:
        sys.exit(f"tilefuse: error: this needs the Python package {error.name!r}, which is not installed")
    except (Error, OSError) as error:
        sys.exit("tilefuse: error: " + " ".join(str(error).splitlines()))


if __name__ == "__main__":
    _main()
