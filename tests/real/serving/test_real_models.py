"""Models from the hub, served as a user would."""

import json

import jsonschema
import openai
import pytest

from models.smollm import SMOLLM
from tests.real.serving.server import serving

TEXT = {"type": "string", "maxLength": 12}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"name": TEXT, "age": {"type": "integer", "minimum": 18, "maximum": 99}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"enum": ["red", "grün", 3, None]}, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"anyOf": [{"type": "string", "format": "date"}, {"type": "boolean"}]},
    {
        "$defs": {"pair": {"type": "array", "prefixItems": [TEXT, {"type": "boolean"}], "items": False}},
        "type": "object",
        "properties": {"first": {"$ref": "#/$defs/pair"}, "kind": {"const": 'a "b"'}},
        "required": ["first"],
        "additionalProperties": False,
    },
]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    flags = "--quantize", "int8", "--rounding", "nearest", "--activations", "int8"
    with serving(SMOLLM, *flags, TILEFUSE_CACHE=str(tmp_path_factory.mktemp("plans"))) as server:
        create = server.openai().chat.completions.create
        yield lambda text, **options: create(
            model=SMOLLM, messages=[{"role": "user", "content": text}], **options
        )


def test_a_name_on_the_hub_answers_and_stops(chat):
    [choice] = chat("What is the capital of France?", logprobs=True).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert (
        bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode()
        == choice.message.content
    )


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_hundred_sampled_replies_fit_their_schemas(chat, schema):
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}
    choices = chat("Give an example in JSON.", response_format=form, n=20, temperature=1.2, seed=0).choices
    assert len(choices) == 20 and len({choice.message.content for choice in choices}) > 1
    for choice in choices:
        jsonschema.validate(
            json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker()
        )


def test_a_template_that_takes_no_tools_refuses_them(chat):
    with pytest.raises(openai.BadRequestError, match="takes no tools"):
        chat("Hi", tools=[{"type": "function", "function": {"name": "now"}}])
