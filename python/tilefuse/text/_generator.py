from __future__ import annotations

import collections.abc
import os
from contextlib import closing
from typing import TYPE_CHECKING

from tilefuse._error import Error
from tilefuse._generator import Generator
from tilefuse.text._files import ModelFiles
from tilefuse.text._replies import Reply, ReplyReader, joined
from tilefuse.text._requests import PromptOptions, RequestBuilder, TextOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tilefuse.text._prompts import Prompt


class TextGenerator:
    """A generator with its model's tokenizer, chat template and stop tokens. Threads may share one.

    A prompt is what the user says, or a list of messages such as {"role": "user", "content": "Hello"}.
    A model without a chat template takes only text, and continues it.
    """

    def __init__(self, generator: Generator, tokenizer: str | os.PathLike[str] | None = None) -> None:
        """`tokenizer` is a model's folder, a tokenizer.json in one, or its name on Hugging Face's hub.

        By default the files come from the generator's plan.
        """
        if not isinstance(generator, Generator):
            raise Error("invalid_argument", f"expected a Generator, but got a {type(generator).__name__}")
        self._generator = generator
        self._builder = RequestBuilder(
            generator, ModelFiles(generator.plan if tokenizer is None else tokenizer)
        )

    def encode(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> list[int]:
        """The tokens that the model is given for a prompt."""
        if unknown := options.keys() - PromptOptions.__annotations__:
            raise TypeError(f"encode has no option {min(unknown)!r}")
        return self._builder.encode(prompt, options)

    def generate(self, prompt: Prompt, **options: Unpack[TextOptions]) -> Reply:
        """Gives the reply. It takes `Generator.add`'s options, where `stop_tokens` adds to the model's own.

        Without a `temperature`, it samples as the model's generation_config.json says.

        stop: the reply ends before the first of these strings.
        json_schema, grammar: the reply fits this JSON schema, or this grammar in Lark or GBNF.
        tools, tool_choice, parallel_tool_calls: as in OpenAI's API. Calls come in `Reply.tool_calls`.
        template_options: variables of the chat template, such as {"enable_thinking": False}.
        prefill: how the reply starts. What follows it is returned.
        raw: continues the text without the chat template.
        """
        if options.get("n") not in (None, 1):
            raise Error("invalid_argument", "generate gives one reply; for n of them, call generate_samples")
        return self.generate_samples(prompt, **options)[0]

    def generate_samples(self, prompt: Prompt, **options: Unpack[TextOptions]) -> list[Reply]:
        """Gives `n` replies, which share the work on their prompt."""
        pieces: dict[int, list[Reply]] = {}
        with closing(self.stream(prompt, **options)) as stream:
            for piece in stream:
                pieces.setdefault(piece.sample, []).append(piece)
        return [joined(pieces[sample]) for sample in sorted(pieces)]

    def stream(
        self, prompt: Prompt, **options: Unpack[TextOptions]
    ) -> collections.abc.Generator[Reply, None, None]:
        """Yields the reply in pieces of whole characters. The last has a `finish`, and may be empty.

        Closing it cancels the rest.
        """
        request = self._builder.build(self._builder.encode(prompt, options), options)
        readers: dict[int, ReplyReader] = {}
        ended: set[int] = set()
        guide = {"guide": request.guide} if request.guide else {}
        with closing(self._generator.stream([request.prompt], **(request.options | guide))) as stream:
            for progress in stream:
                sample = progress.sequence
                if sample not in readers:
                    readers[sample] = request.reader(sample)
                if sample in ended or (piece := readers[sample].read(progress)) is None:
                    continue
                yield piece
                if piece.finish:
                    ended.add(sample)
                if len(ended) == request.options.get("n", 1):  # Stop strings leave their sequences running.
                    return
