"""The requests of OpenAI's API, with their limits. A field that is not listed here is refused."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from tilefuse.serve._errors import HttpError

MOST_SEQUENCES = 128
_MOST_SCHEMA_BYTES = 128 << 10


def _limit_schema(value: Any) -> Any:
    text = json.dumps(value, default=lambda body: body.model_dump(exclude_none=True), ensure_ascii=False)
    if len(text.encode()) > _MOST_SCHEMA_BYTES:
        raise ValueError(f"it has over {_MOST_SCHEMA_BYTES} bytes")
    return value


_Small = AfterValidator(_limit_schema)
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Tokens = Annotated[list[_Count], Field(min_length=1, fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Bias = dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]
_Texts = Annotated[list[str], Field(min_length=1, max_length=2048, fail_fast=True)]
_TokenLists = Annotated[list[_Tokens], Field(min_length=1, max_length=2048, fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class OpenAiBody(Body):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Clients send null for what they leave out, also for fields that are refused."""
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}


class ModelBody(OpenAiBody):
    model: str | None = None
    user: str | None = None
    """A label, which changes no reply."""

    def check_model(self, name: str) -> None:
        check_model(self.model, name)


def check_model(wanted: str | None, name: str) -> None:
    if wanted not in (None, name):
        problem = f"there is no model {wanted!r}; this server has {name!r}"
        raise HttpError(404, problem, param="model", code="model_not_found")


def each_input(given: Any) -> list[str | list[int]]:
    """One text, one list of tokens, or a list of either."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)


class EmbeddingBody(ModelBody):
    input: str | _Texts | _Tokens | _TokenLists
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"


class StreamOptions(OpenAiBody):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(OpenAiBody):
    name: str | None = None
    description: str | None = None
    schema_: Annotated[dict[str, Any], _Small, Field(alias="schema")]
    strict: bool | None = None


class ResponseFormat(OpenAiBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class SamplingBody(ModelBody):
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_SEQUENCES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: _Bias | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    # Beyond OpenAI's, by the names that other servers use.
    top_k: _Count | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    stop_token_ids: Annotated[list[_Count], Field(max_length=256)] | None = None
    allowed_token_ids: _Tokens | None = None
    grammar: Annotated[str, _Small] | None = None


class CompletionBody(SamplingBody):
    prompt: str | _Texts | _Tokens | _TokenLists
    echo: bool = False
    logprobs: _Alternatives | None = None
    best_of: int | None = None


class TextPart(OpenAiBody):
    type: Literal["text"]
    text: str


class CalledFunction(OpenAiBody):
    name: str
    arguments: str
    parsed_arguments: Any = None
    """OpenAI's client adds this copy to a message that it has parsed."""


class Call(OpenAiBody):
    id: str
    type: Literal["function"]
    function: CalledFunction
    index: int | None = None
    """It is left over in a call that was put together from a stream."""


class Message(OpenAiBody):
    # A template may build a control token from the role, so no other is taken.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    parsed: Any = None
    """OpenAI's client adds this copy to a message that it has parsed."""


class Function(OpenAiBody):
    name: Annotated[str, Field(pattern="^[a-zA-Z0-9_-]{1,64}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(OpenAiBody):
    type: Literal["function"]
    function: Function


class ChatBody(SamplingBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=4096, fail_fast=True)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives | None = None
    tools: Annotated[list[Tool], Field(max_length=128), _Small] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    # Each is taken only where it asks for what happens anyway.
    store: Literal[False] = False
    modalities: list[Literal["text"]] | None = None
    service_tier: Literal["auto", "default"] = "auto"
    # Labels, like `user`.
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    # Beyond OpenAI's.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
