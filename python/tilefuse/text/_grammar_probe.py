"""Tries a grammar in a process of its own. This file is also that program, so it imports no tilefuse.

llguidance limits the work for each token, but compiling can fill the stack or take for ever.
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
from functools import lru_cache

# Of the processor's time, so that the answer does not depend on the load.
SECONDS = 3
# Less than a thread has, which leaves the real run a margin.
_STACK_BYTES = 1 << 20


@lru_cache(64)
def is_tractable(source: str, special_tokens: tuple[str, ...], vocabulary_size: int) -> bool:
    """Any fault that ends in an ordinary error is left for the real run to report."""
    data = json.dumps([source, special_tokens, vocabulary_size]).encode()
    # In a session of its own, Ctrl-C cannot pass for a crash.
    probe = subprocess.run(
        [sys.executable, __file__], input=data, capture_output=True, start_new_session=True
    )
    return probe.returncode >= 0


class _Bytes:
    """A vocabulary that is quick to load, and has the tokens that a grammar may name or number."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, special_tokens: list[str], size: int) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<>", *map(str.encode, special_tokens)]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(source: str, special_tokens: list[str], vocabulary_size: int) -> None:
    import llguidance

    for kind, most in ("CORE", 0), ("CPU", SECONDS), ("STACK", _STACK_BYTES):
        resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (most, most))
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes(special_tokens, vocabulary_size)))
    llguidance.LLMatcher(tokenizer, llguidance.grammar_from("grammar", source)).compute_bitmask()


if __name__ == "__main__":
    _compile(*json.load(sys.stdin))
