"""OpenAI's own client against a server. Its types are the specification, so each response must fit them."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParameters
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParameters
from tilefuse.serve._bodies import ChatBody, CompletionBody

from tests.python.byte_tokenizer import BOS, EOS

# The client warns that /v1/completions is deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


def checked(kind, response):
    return kind.model_validate(response.to_dict(), strict=True)


@pytest.fixture(scope="module")
def chat(client):
    def run(messages=HI, max_tokens=24, **options):
        response = client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=max_tokens, **options
        )
        if options.get("stream"):
            return [checked(ChatCompletionChunk, chunk) for chunk in response]
        return checked(ChatCompletion, response)

    return run


def test_models(client):
    [model] = client.models.list()
    assert checked(Model, model).id == client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="other", messages=HI)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    ("sent", "options"),
    [
        ({}, None),
        ({"temperature": 1.5, "top_p": 0.5, "seed": 7}, None),
        ({"temperature": 2, "top_k": 3, "seed": 7}, None),
        ({"temperature": 2, "min_p": 0.9, "seed": 7}, None),
        ({"temperature": 2, "seed": -1}, {"temperature": 2, "seed": 2**64 - 1}),
        ({"temperature": 2, "top_p": 0}, {}),
        ({"presence_penalty": -2}, None),
        ({"frequency_penalty": -1}, None),
        ({"repetition_penalty": 0.2}, None),
        ({"logit_bias": {"97": 100}}, {"logit_bias": {97: 100}}),
        ({"allowed_token_ids": [97], "stop_token_ids": [97]}, {"allowed_tokens": [97], "stop_tokens": [97]}),
        ({"allowed_token_ids": [97], "stop": "aaa"}, {"allowed_tokens": [97], "stop": "aaa"}),
        ({"grammar": 'root ::= "yes" | "no"'}, None),
        ({"chat_template_kwargs": {"mood": "sad"}}, {"template_options": {"mood": "sad"}}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"user": "me", "store": False, "modalities": ["text"], "audio": None}, {}),
    ],
)
def test_a_parameter_does_what_it_does_in_the_library(chat, library, sent, options):
    options = sent if options is None else options
    expected, response = library.generate("Hi", max_new_tokens=24, **options), chat(extra_body=sent)
    assert not options or expected != library.generate("Hi", max_new_tokens=24)
    [choice] = response.choices
    assert (choice.message.content, choice.finish_reason) == (expected, expected.finish)
    assert response.usage.completion_tokens == len(expected.tokens)
    assert response.usage.total_tokens - len(expected.tokens) == response.usage.prompt_tokens


def test_a_stream_adds_up_to_the_whole_response(chat):
    options = {"n": 3, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole = chat(**options)
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        own = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert "".join(one.delta.content or "" for one in own) == choice.message.content
        assert [entry for one in own for entry in one.logprobs.content] == choice.logprobs.content
        assert [one.delta.role for one in own] == ["assistant", *[None] * (len(own) - 1)]
        assert [one.finish_reason for one in own] == [*[None] * (len(own) - 1), choice.finish_reason]
        assert own[-1].seed == choice.seed == 5 + choice.index


def test_logprobs(chat, library):
    options = {"temperature": 1, "seed": 2, "logit_bias": {EOS: -100}}
    expected = library.generate("Hi", max_new_tokens=24, logprobs=3, **options).logprobs
    entries = chat(logprobs=True, top_logprobs=3, **options).choices[0].logprobs.content
    assert [one.logprob for one in entries] == [one.logprob for one in expected]
    assert [top.logprob for top in entries[0].top_logprobs] == [logprob for _, logprob in expected[0].top]
    assert all(one.bytes == [own.token] for one, own in zip(entries, expected) if own.token > 5)


def test_usage_counts_the_tokens_from_the_cache(chat):
    document = [{"role": "system", "content": "A long document. " * 6}]
    first, second = (chat([*document, {"role": "user", "content": text}], 1, n=2).usage for text in "ab")
    assert (first.prompt_tokens, first.completion_tokens) == (112, 2)
    assert [usage.prompt_tokens_details.cached_tokens for usage in (first, second)] == [0, 96]


def test_messages_reach_the_template_in_its_own_form(chat, library):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    sent = [
        {"role": "developer", "content": [{"type": "text", "text": text} for text in ("a", "b")]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain</s>"},
        {"role": "assistant", "content": "So"},
    ]
    text = 's:a\nb;a:<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>;t:Rain'
    tokens = [*library.encode(text, raw=True), *b"</s>;a:So"]
    response = chat(sent, extra_body={"continue_final_message": True}, logprobs=True)
    assert response.usage.prompt_tokens == len(tokens)
    [result] = library._generator.generate([tokens], max_new_tokens=1, logprobs=0)
    assert response.choices[0].logprobs.content[0].logprob == result.logprobs[0].logprob


def test_tool_calls_whole_and_streamed(chat, client):
    options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 400, "temperature": 1, "seed": 1}
    options["logit_bias"] = {EOS: 100}
    names = set()
    for choice in chat(n=8, **options).choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        names |= {(call.function.name, call.function.arguments) for call in choice.message.tool_calls}
    assert names == {("time", "{}"), ("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Lima"}')}

    options |= {"tools": TOOLS[:1], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    with client.chat.completions.stream(model="tiny", messages=HI, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert call.function.parsed_arguments == json.loads(call.function.arguments)
    # The client's own message goes back as it is.
    assert chat(
        [*HI, message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}], tools=TOOLS
    ).choices


def test_a_model_may_decide_to_call_unless_that_is_ruled_out(chat):
    options = {"tools": TOOLS, "logit_bias": {3: 100}, "max_tokens": 80, "parallel_tool_calls": False}
    assert len(chat(**options).choices[0].message.tool_calls) == 1
    assert chat(tool_choice="none", **options).choices[0].message.tool_calls is None


def test_the_clients_parser_reads_a_structured_reply(client):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "green"]
        is_sure: bool

    response = client.chat.completions.parse(model="tiny", messages=HI, response_format=Answer)
    assert isinstance(response.choices[0].message.parsed, Answer)


def test_completions_of_several_prompts(client, library):
    options = {"n": 2, "temperature": 1, "seed": 3}
    expected = [
        reply
        for text in ("a", "bc")
        for reply in library.generate_samples(text, raw=True, max_new_tokens=16, **options)
    ]
    for prompt in ["a", "bc"], [[BOS, 97], [BOS, 98, 99]]:
        response = checked(Completion, client.completions.create(model="tiny", prompt=prompt, **options))
        assert [(one.index, one.text) for one in response.choices] == list(enumerate(expected))
        assert response.usage.prompt_tokens == 5
    chunks = [
        one.choices[0]
        for one in client.completions.create(model="tiny", prompt=prompt, stream=True, **options)
    ]
    assert ["".join(one.text for one in chunks if one.index == index) for index in range(4)] == expected


@pytest.mark.parametrize("length", [0, 2])
def test_an_echo_has_the_logprobs_of_the_prompt(client, library, length):
    options = {"model": "tiny", "prompt": "aé!", "echo": True, "logprobs": 1, "max_tokens": length}
    [choice] = client.completions.create(**options, logit_bias={"98": 100}).choices
    reply = library.generate(
        "aé!", raw=True, max_new_tokens=length, logprobs=1, prompt_logprobs=1, logit_bias={98: 100}
    )
    assert choice.text == "aé!" + "b" * length
    assert choice.logprobs.tokens == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "!", *"b" * length]
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 2, 3, 4][: 5 + length]
    assert choice.logprobs.token_logprobs == [
        None,
        *(one.logprob for one in reply.prompt_logprobs + reply.logprobs),
    ]
    assert choice.logprobs.top_logprobs[1]["a"] == choice.logprobs.token_logprobs[1]


def test_an_echo_keeps_control_tokens_and_has_a_limit(server):
    for prompt in "<s>a</s>b", [BOS, 97, EOS, 98]:
        [choice] = server.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=0)["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<s>a</s>b", [0, 3, 4, 8])
    body = {"prompt": "a" * 500, "echo": True, "logprobs": 20, "n": 128}
    assert server.http.post("/v1/completions", json=body).json()["error"]["param"] == "echo"


def test_every_other_parameter_of_the_specification_is_refused(server):
    for path, theirs, own, body in (
        ("chat/completions", ChatParameters, ChatBody, {"messages": HI}),
        ("completions", CompletionParameters, CompletionBody, {"prompt": "a"}),
    ):
        for name in theirs.__annotations__.keys() - own.model_fields.keys() | {"invented"}:
            error = server.http.post(f"/v1/{path}", json=body | {name: "a"}).json()["error"]
            assert (error["param"], error["code"]) == (name, "unsupported_parameter")


def schema(fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": fields}}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "user|>", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"n": 129}, "n: .* 128"),
        ({"n": True}, "n: "),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stop": ""}, "stop"),
        ({"store": True}, "store"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"max_completion_tokens": 5}, "differs"),
        ({"max_tokens": 10**9}, "maximum context length"),
        ({"logit_bias": {"256": 1}, "stream": True}, "256"),
        ({"reasoning_effort": "low"}, "no option 'reasoning_effort'; it has mood"),
        ({"continue_final_message": True}, "the assistant's"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among"),
        ({"tools": [TOOLS[0]] * 2}, "name of two"),
        ({"response_format": {"type": "json_schema"}}, "must be given"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"description": "a" * 140_000}), "over 131072 bytes"),
        (schema({"$ref": "#"}), "schema"),
        ({"grammar": "start: " + "(" * 20_000 + '"a"' + ")" * 20_000}, "grammar"),
    ],
)
def test_a_refusal_has_openais_form(chat, body, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        chat(extra_body=body)
    assert caught.value.type == "invalid_request_error"
    assert set(caught.value.body) == {"message", "type", "param", "code"}
