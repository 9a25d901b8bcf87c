from __future__ import annotations

import collections.abc
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING

from tilefuse._error import Error
from tilefuse._generator import Generator, Progress, RequestOptions
from tilefuse.text._decoding import decode_pieces
from tilefuse.text._files import ModelFiles
from tilefuse.text._generation_config import SamplingDefaults
from tilefuse.text._prompts import PromptFormat

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tilefuse.text._prompts import Prompt


class Reply(str):
    """A reply, or a piece of one."""

    seed: int | None
    """Give it as `seed` to sample the same reply again. None if nothing was drawn, as at temperature 0."""


class TextGenerator:
    """A generator with its model's tokenizer, chat template and stop tokens. Threads may share one.

    A prompt is what the user says, or a list of messages such as {"role": "user", "content": "Hello"}.
    A model without a chat template takes only text, and continues it.
    """

    def __init__(self, generator: Generator, tokenizer: str | os.PathLike[str]) -> None:
        """`tokenizer` is a model's folder, a tokenizer.json in one, or its name on Hugging Face's hub."""
        if not isinstance(generator, Generator):
            raise Error("invalid_argument", f"expected a Generator, but got a {type(generator).__name__}")
        self._generator = generator
        files = ModelFiles(tokenizer)
        self._format, self._sampling = PromptFormat(files), SamplingDefaults(files)
        # Configurations keep their defaults even where the vocabulary was cut.
        vocabulary = range(generator.vocabulary_size)
        self._stop_tokens = [token for token in self._format.stop_tokens if token in vocabulary]

    def encode(self, prompt: Prompt) -> list[int]:
        """The tokens that the model is given for a prompt."""
        return self._format.encode(prompt)

    def generate(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> Reply:
        """Gives the reply. The options are `Generator.add`'s, and `stop_tokens` adds to the model's own.

        Without a `temperature`, it samples as the model's generation_config.json says.
        """
        pieces = list(self.stream(prompt, **options))
        return _reply("".join(pieces), pieces[0].seed)

    def stream(
        self, prompt: Prompt, **options: Unpack[RequestOptions]
    ) -> collections.abc.Generator[Reply, None, None]:
        """Yields the reply in pieces of whole characters, at least one. Closing it cancels the rest."""
        tokens, options = self.encode(prompt), self._sampling.fill(options)
        options["stop_tokens"] = [*self._stop_tokens, *options.get("stop_tokens", ())]
        # A reply is a text of its own, but a continuation keeps the space that joins it to the prompt.
        context = [] if self._format.template else tokens
        with closing(self._generator.stream([tokens], **options)) as stream:
            first = next(stream)
            pieces = decode_pieces(self._format.tokenizer, _visible_tokens(chain([first], stream)), context)
            # An empty reply has a seed too.
            for piece in chain([next(pieces, "")], pieces):
                yield _reply(piece, first.seed)


def _reply(text: str, seed: int | None) -> Reply:
    reply = Reply(text)
    reply.seed = seed
    return reply


def _visible_tokens(stream: Iterable[Progress]) -> Iterator[int]:
    for progress in stream:
        yield from progress.tokens[:-1] if progress.finish == "stop" else progress.tokens
        if progress.finish == "failed":
            raise Error("invalid_argument", f"the model fails on this prompt: {progress.error}")
        if progress.finish == "invalid_logits":
            problem = "the model's logits are not finite; if its cache is float16, compile it with float32"
            raise Error("invalid_model", problem)
