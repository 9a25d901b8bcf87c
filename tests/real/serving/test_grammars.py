"""Schemas, grammars and tools in the library."""

import json
import re

import jsonschema
import pytest
import tilefuse
from tilefuse.text._files import ModelFiles
from tilefuse.text._requests import RequestBuilder

from tests.python.byte_tokenizer import EOS, TOOL_TAGS, TOOL_TEMPLATE, byte_tokenizer, save_tokenizer
from tests.python.common import raises

TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}},
    },
    {"type": "function", "function": {"name": "now"}},
]
ADD, NOW = '{"name": "add", "arguments": {"a": 1}}', '{"name": "now", "arguments": {}}'
CALLS = [("add", {"a": 1}), ("now", {})]
LLAMA_ADD = ADD.replace("arguments", "parameters")
FAMILIES = {
    "hermes": (TOOL_TEMPLATE, byte_tokenizer(TOOL_TAGS)),
    "hermes without tokens": (TOOL_TEMPLATE, byte_tokenizer()),
    "mistral": ('{{ tools | length }}[TOOL_CALLS]"id"', byte_tokenizer(special=["[TOOL_CALLS]"])),
    "llama": (
        '<|start_header_id|>{{ tools | length }}"parameters"',
        byte_tokenizer(special=["<|start_header_id|>", "<|python_tag|>"]),
    ),
}


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


@pytest.fixture
def replay(tiny_plan, tmp_path):
    """Reads `text` as if the model had written it. Gives None if the grammar rules that out."""

    def run(family, text, finish="stop", **options):
        template, tokenizer = FAMILIES[family]
        save_tokenizer(
            tmp_path, {"tokenizer.json": tokenizer.to_str()}, eos_token="</s>", chat_template=template
        )
        builder = RequestBuilder(
            tilefuse.Generator(tilefuse.Plan.load(tiny_plan), threads=1), ModelFiles(tmp_path)
        )
        request = builder.build([1], {"tools": TOOLS, **options})
        tokens = tokenizer.encode(text, add_special_tokens=False).ids + [EOS] * (finish == "stop")
        guide, reader, pieces = request.guide(), request.reader(0), []
        for place, (last, token) in enumerate(zip([None, *tokens], tokens), 1):
            if not guide(last)[token // 32] >> token % 32 & 1:
                return None
            pieces.append(
                reader.read(tilefuse.Progress(0, [token], finish if place == len(tokens) else None))
            )
        assert all(re.fullmatch("[a-zA-Z0-9]{9}", call.id) for call in pieces[-1].tool_calls)
        return "".join(filter(None, pieces)), [(call.name, call.arguments) for call in pieces[-1].tool_calls]

    return run


@pytest.mark.parametrize("family", ["hermes", "hermes without tokens"])
@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, ("", [])),
        ("Just <tool prose {}", {}, ("Just <tool prose {}", [])),
        (tagged(ADD, NOW), {}, ("", CALLS)),
        ("<think>é {}\n" + tagged(ADD), {}, ("<think>é {}\n", CALLS[:1])),
        (tagged(ADD, NOW), {"parallel_tool_calls": False}, None),
        (tagged(ADD.replace("add", "sub")), {}, None),
        (tagged(ADD.replace("1", '"1"')), {}, None),
        ("Prose", {"tool_choice": "required"}, None),
        (tagged(NOW), {"tool_choice": TOOLS[0]}, None),
        (tagged(ADD), {"tool_choice": TOOLS[0]}, ("", CALLS[:1])),
        (tagged(ADD), {"json_schema": {"type": "integer"}}, ("", CALLS[:1])),
        ("12", {"json_schema": {"type": "integer"}}, ("12", [])),
        ("Prose", {"json_schema": {"type": "integer"}}, None),
        (tagged(ADD, NOW)[:-20], {"finish": "length"}, ("", CALLS[:1])),
    ],
)
def test_calls_between_tags(replay, family, text, options, expected):
    assert replay(family, text, **options) == expected


@pytest.mark.parametrize(
    ("family", "text", "options", "expected"),
    [
        ("mistral", f"[TOOL_CALLS] [{ADD}, {NOW}]", {}, ("", CALLS)),
        ("mistral", f"Wait.[TOOL_CALLS][{ADD}]", {}, ("Wait.", CALLS[:1])),
        ("mistral", f"[{ADD}]", {}, (f"[{ADD}]", [])),
        ("mistral", f"[{ADD}]", {"tool_choice": "required"}, None),
        ("llama", LLAMA_ADD, {}, ("", CALLS[:1])),
        ("llama", f"<|python_tag|>{LLAMA_ADD}", {"tool_choice": "required"}, ("", CALLS[:1])),
        ("llama", f"Say {LLAMA_ADD}", {}, (f"Say {LLAMA_ADD}", [])),
        ("llama", '{"name": "Ann"}', {"json_schema": {"type": "object"}}, ('{"name": "Ann"}', [])),
        ("llama", ADD, {}, None),
    ],
)
def test_calls_in_json(replay, family, text, options, expected):
    assert replay(family, text, **options) == expected


def test_only_a_strict_tool_needs_every_keyword_enforced(library):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    options = {"tools": [{"function": function}], "tool_choice": "required", "max_new_tokens": 5}
    assert library.generate("Hi", **options).finish == "length"
    function["strict"] = True
    with raises("invalid_argument", "uniqueItems"):
        library.generate("Hi", **options)


@pytest.mark.parametrize("grammar", ['start: /[a-c]{3}/ "-" /[0-9]/', 'root ::= [a-c] [a-c] [a-c] "-" [0-9]'])
def test_a_grammar_in_lark_or_gbnf(library, grammar):
    replies = library.generate_samples("Hi", grammar=grammar, n=8, temperature=2)
    assert all(re.fullmatch(r"[a-c]{3}-\d", reply) and reply.finish == "stop" for reply in replies)


def test_a_schema_covers_the_prefilled_reply(library):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    jsonschema.validate(
        json.loads("[true," + library.generate("Hi", json_schema=schema, prefill="[true,")), schema
    )
    with raises("invalid_argument", "prefilled reply does not fit"):
        library.generate("Hi", json_schema=schema, prefill="{")


@pytest.mark.parametrize(
    "rules",
    ["".join(f"r{step}: r{step + 1}\n" for step in range(9000)) + 'r9000: "a"', f"r0: /{'a?' * 60_000}/"],
    ids=["deep", "slow"],
)
def test_a_grammar_that_would_crash_or_hang_its_compiler_is_refused(library, rules):
    with raises("invalid_argument", "too complex"):
        library.generate("Hi", grammar=f"start: <think> <[255]> r0\n{rules}")
