"""From the requests of OpenAI's API to those of `tilefuse.text`."""

from __future__ import annotations

import json
from typing import Any, cast

from tilefuse._generator import Generator
from tilefuse.serve._bodies import (
    MOST_SEQUENCES,
    ChatBody,
    CompletionBody,
    Message,
    SamplingBody,
    Tool,
    each_input,
)
from tilefuse.serve._errors import HttpError
from tilefuse.text._requests import RequestBuilder, TextOptions, TextRequest
from tilefuse.text._tools import call_format

_SAME_NAMES = (
    "n temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty stop grammar"
)
_COMPLETION_TOKENS = 16
_MOST_PROMPT_LOGPROBS = 1 << 20


def _refusal(param: str, problem: str) -> HttpError:
    return HttpError(400, f"{param}: {problem}", param=param)


class Translator:
    def __init__(self, generator: Generator, builder: RequestBuilder) -> None:
        self._builder = builder
        self._context_length = generator.context_length
        # An encoder's memory grows with the square of its input, so it gets no more than it was trained on.
        trained = builder.format.settings.get("model_max_length") or self._context_length
        self._encoder_length = min(trained, self._context_length) if generator.takes_encoder_inputs else None

    def chat(self, body: ChatBody) -> list[TextRequest]:
        options = _sampling_options(body)
        if body.top_logprobs is not None and not body.logprobs:
            raise _refusal("top_logprobs", "it needs logprobs to be true")
        options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        options["template_options"] = dict(body.chat_template_kwargs or {})
        if body.reasoning_effort is not None:
            options["template_options"]["reasoning_effort"] = body.reasoning_effort
        if body.tools or any(message.tool_calls for message in body.messages):
            call_format(self._builder.format.tool_template)  # Any other template would leave them out.
        if body.tool_choice != "none":
            choice = body.tool_choice
            options["tool_choice"] = (
                choice.model_dump(exclude_none=True) if isinstance(choice, Tool) else choice
            )
            options["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools or ()]
            options["parallel_tool_calls"] = body.parallel_tool_calls

        messages = [_message(message, f"messages.{index}") for index, message in enumerate(body.messages)]
        if body.add_generation_prompt == body.continue_final_message:
            raise _refusal("add_generation_prompt", "it must be the opposite of continue_final_message")
        if body.continue_final_message:
            if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
                raise _refusal("continue_final_message", "the last message must be the assistant's text")
            options["prefill"] = messages.pop()["content"]

        limits = {body.max_tokens, body.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise _refusal("max_tokens", "it differs from max_completion_tokens")
        tokens = self._builder.encode(messages, cast(TextOptions, options))
        return [self._build(tokens, options, next(iter(limits), None), self._context_length, "messages")]

    def completion(self, body: CompletionBody) -> list[TextRequest]:
        if body.best_of not in (None, body.n):
            raise _refusal("best_of", "it is supported only where it equals n")
        if body.echo and self._encoder_length:
            raise _refusal("echo", "this model does not continue its prompt, but gives it to an encoder")
        prompts = each_input(body.prompt)
        if len(prompts) * body.n > MOST_SEQUENCES:
            raise _refusal("prompt", f"the number of prompts times n is over {MOST_SEQUENCES}")
        options = _sampling_options(body) | {"raw": True, "logprobs": body.logprobs}
        options["prompt_logprobs"] = body.logprobs if body.echo else None
        encoded = [self._builder.format.encode_text(one) if isinstance(one, str) else one for one in prompts]
        per_token = body.n * (body.logprobs + 1) if body.echo and body.logprobs is not None else 0
        if per_token * sum(map(len, encoded)) > _MOST_PROMPT_LOGPROBS:
            raise _refusal("echo", f"the prompts would have over {_MOST_PROMPT_LOGPROBS} log-probabilities")
        return [
            self._build(tokens, options, body.max_tokens, _COMPLETION_TOKENS, "prompt") for tokens in encoded
        ]

    def _build(
        self, tokens: list[int], options: dict[str, Any], limit: int | None, usual_limit: int, param: str
    ) -> TextRequest:
        def check(length: int, most: int) -> None:
            if length > most:
                problem = (
                    f"this model's maximum context length is {most} tokens, but the request needs {length}"
                )
                raise HttpError(400, problem, param=param, code="context_length_exceeded")

        if self._encoder_length:
            check(len(tokens), self._encoder_length)
        request = self._builder.build(tokens, cast(TextOptions, options))
        check(len(request.prompt) + (1 if limit is None else limit), self._context_length)
        room = self._context_length - len(request.prompt)
        request.options["max_new_tokens"] = min(usual_limit, room) if limit is None else limit
        return request


def _sampling_options(body: SamplingBody) -> dict[str, Any]:
    if body.stream_options is not None and not body.stream:
        raise _refusal("stream_options", "it needs stream to be true")
    options = {name: getattr(body, name) for name in _SAME_NAMES.split()}
    options |= {"stop_tokens": body.stop_token_ids, "allowed_tokens": body.allowed_token_ids}
    if body.top_p == 0:  # The smallest set is the likeliest token.
        options |= {"top_p": None, "top_k": 1}
    if body.seed is not None:
        options["seed"] = body.seed % 2**64
    if body.logit_bias:
        options["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    if form := body.response_format:
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise _refusal("response_format", "json_schema must be given with that type, and with no other")
        if form.type != "text":
            options["json_schema"] = form.json_schema.schema_ if form.json_schema else {"type": "object"}
    return options


def _message(message: Message, param: str) -> dict[str, Any]:
    """In the form that chat templates expect."""
    if message.content is None and not message.tool_calls:
        raise _refusal(f"{param}.content", "it is required")
    if message.tool_calls and message.role != "assistant":
        raise _refusal(f"{param}.tool_calls", "only the assistant calls tools")
    content = message.content or ""
    fields: dict[str, Any] = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        "name": message.name,
        "tool_call_id": message.tool_call_id,
    }
    for call in message.tool_calls or ():
        try:
            arguments = json.loads(call.function.arguments or "{}")
        except (ValueError, RecursionError) as error:
            raise _refusal(f"{param}.tool_calls", f"the arguments are not JSON: {error}") from error
        function = {"name": call.function.name, "arguments": arguments}
        fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return fields
