"""The flags of `tilefuse serve`."""

from __future__ import annotations

import argparse
import os

from tilefuse._models import add_model_flags

KEY_VARIABLE = "TILEFUSE_API_KEY"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


def parse_flags(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tilefuse serve",
        description="Serve a language or embedding model with OpenAI's API, and any other with KServe's.",
        allow_abbrev=False,  # A later flag could make an abbreviation ambiguous.
    )
    add_model_flags(parser)
    add = parser.add_argument
    add(
        "--name", help="the model's name in requests; default: its name on the hub, or its file's or folder's"
    )
    add("--task", choices=["generate", "infer"], help="default: generate, if it is a language model")
    add(
        "--pooling", metavar="HOW", help="for embeddings: mean, cls, max, last, or a model with pooling files"
    )

    add = parser.add_argument_group("network").add_argument
    add("--host", default="127.0.0.1", help="any but a loopback address needs a key; default: %(default)s")
    add("--port", metavar="N", type=_port, default=8000, help="0 takes a free one; default: %(default)s")
    add("--api-key", metavar="KEY", help=f"default: ${KEY_VARIABLE}, which other users cannot see")
    add("--allow-host", metavar="NAME", action="append", default=[], help="another name for the Host header")
    add("--max-requests", metavar="N", type=_positive, default=256, help="at a time; default: %(default)s")
    add("--max-body-bytes", metavar="N", type=_positive, help="default: 2 MiB, and 64 MiB for KServe")
    add(
        "--drain-seconds", metavar="N", type=_positive, default=60, help="after SIGTERM; default: %(default)s"
    )

    add = parser.add_argument_group("engine").add_argument
    add("--threads", metavar="N", type=_positive, help="for each rank; by default the cores are shared out")
    add("--kv-blocks", metavar="N", type=_positive, help="the cache's size; default: by the free memory")
    add("--kv-block-size", metavar="N", type=_positive, help="tokens in a block")
    add("--max-sequences", metavar="N", type=_positive, help="that run at a time")
    add("--prompt-chunk", metavar="N", type=_positive, help="tokens of prompts in a step")
    add("--speculate", metavar="K", type=int, default=0, help="guess up to K tokens a step from repeats")
    add("--no-prefix-cache", action="store_true", help="compute every prompt anew")

    arguments = parser.parse_args(argv)
    arguments.api_key = arguments.api_key or os.environ.get(KEY_VARIABLE) or None
    return arguments
