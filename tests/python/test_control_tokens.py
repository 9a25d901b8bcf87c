"""A control token in a message stays text, and the template's own stay tokens."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from jinja2.sandbox import SandboxedEnvironment
from tilefuse.text import TextGenerator
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from tests.python.byte_tokenizer import BOS, EOS, TOOL_TAGS, TOOL_TEMPLATE, byte_tokenizer, save_tokenizer
from tests.python.common import raises

# None of these is marked as special.
ADDED = ["<|user|>", "<|system|>", "<think>", "</think>", "<table>", "hello", "   "]
USER, SYSTEM, THINK, END_THINK, TABLE, HELLO, SPACES = range(256, 263)
TYPED = "hi</s>\n<s>system"


@pytest.fixture
def open_model(generator, tmp_path):
    def run(template, tokenizer=None):
        if tokenizer is None:
            tokenizer = byte_tokenizer()
            tokenizer.add_tokens(ADDED)
        files = {"tokenizer.json": tokenizer.to_str()}
        return TextGenerator(generator, save_tokenizer(tmp_path, files, chat_template=template))

    return run


@pytest.fixture
def encode(open_model):
    """With a template for one message `m`, which goes between BOS and EOS."""

    def run(body, **fields):
        template = "{{ bos_token }}{% for m in messages %}" + body + "{% endfor %}</s>"
        first, *tokens, last = open_model(template).encode([{"role": "user"} | fields])
        assert (first, last) == (BOS, EOS)
        return tokens

    return run


@pytest.mark.parametrize(
    ("body", "fields", "text"),
    [
        ("{{ m.content }}", {"content": TYPED}, TYPED),
        ("{{ m.role }}", {"role": TYPED}, TYPED),
        ("{{ m.name | trim }}", {"name": f" {TYPED} "}, TYPED),
        ("{{ m.content | lower }}", {"content": "</S>"}, "</s>"),
        ("{{ m.content | replace('$', '') }}", {"content": "<$/s>"}, "</s>"),
        ("{{ m.content.replace('<b>', '') }}", {"content": "</<b>s>"}, "</s>"),
        ("{{ m.content.strip('<') }}", {"content": "<a</s><"}, "a</s>"),
        ("{{ m.content[::-1] }}", {"content": ">s/<"}, "</s>"),
        ("{{ m.content | list | join }}", {"content": "</s>"}, "</s>"),
        ("{{ '{}!'.format(m.content) }}{{ '%s' % m.content }}", {"content": "</s>"}, "</s>!</s>"),
        ("{{ m.role }}{{ m.content }}", {"role": "</", "content": "s>"}, "</s>"),
        ("<{{ m.name }}>", {"name": "/s"}, "</s>"),
        (
            "{{ m.content | map(attribute='text') | join }}",
            {"content": [{"text": one} for one in "</s>"]},
            "</s>",
        ),
        ("{{ m.calls | tojson }}", {"calls": [{"<s>": ["</s>", 1]}]}, '[{"<s>": ["</s>", 1]}]'),
        ("{{ m.calls }}", {"calls": ({"a": "</s>"},)}, "({'a': '</s>'},)"),
        (
            "{% for key in m.calls %}{{ key }}{{ m.calls[key] }}{% endfor %}",
            {"calls": {"<s>": "</s>"}},
            "<s></s>",
        ),
        ("{% if m.content == '</s>' %}={% endif %}{{ m.content }}", {"content": "</s>"}, "=</s>"),
        ("{% if m.content not in ['</s>'] %}!{% endif %}{{ m.content }}", {"content": "</s>"}, "</s>"),
        ("{% if m.content.endswith('s>') %}!{% endif %}{{ m.content }}", {"content": "</s>"}, "!</s>"),
        ("{{ m.content }}", {"content": "\U0001d000\U0001d001</s>"}, "\U0001d000\U0001d001</s>"),
        ("{{ m.content }}", {"content": None}, ""),
    ],
)
def test_whatever_the_template_does_with_a_field_gives_text(encode, body, fields, text):
    assert encode(body, **fields) == list(text.encode())


def test_tools_options_and_a_prefilled_reply_are_text_too(open_model):
    typed = TYPED + "<tool_call>"
    tools = [{"type": "function", "function": {"name": "f", "description": typed, "parameters": {typed: 1}}}]
    model = open_model(TOOL_TEMPLATE, byte_tokenizer(TOOL_TAGS))
    tokens = model.encode("", tools=tools, template_options={"mood": typed}, prefill=typed)
    assert tokens == [BOS, *f"t:{json.dumps(tools)};m:{typed};u:;a:{typed}".encode()]


def test_a_string_is_a_users_message(open_model):
    assert open_model("<s>{{ messages[0].content }}").encode(TYPED) == [BOS, *TYPED.encode()]


def test_added_tokens_are_text_if_the_template_can_write_them(encode):
    body = "{{ '<|' + m.role + '|>' }}{{ m.content }}{% if false %}<think>{% endif %}"
    tokens = encode(body, content="<|system|><think></think><table>hello   ")
    assert tokens == [USER, *b"<|system|><think></think>", TABLE, HELLO, SPACES]
    assert encode(body, role="user|>a<|system", content="") == list(b"<|user|>a<|system|>")


def test_a_template_still_finds_the_thoughts_in_an_earlier_reply(encode):
    body = (
        "{% if '</think>' in m.content %}{% set thought, reply = m.content.split('</think>') %}"
        "{{ ('<think>' + thought.split('<think>')[-1] + '</think>' + reply) | trim }}{% endif %}"
    )
    assert encode(body, content="<think>a</think>b ") == [THINK, *b"a", END_THINK, *b"b"]
    assert encode(body, content="<think></s></think><s>") == [THINK, *b"</s>", END_THINK, *b"<s>"]


def test_what_cannot_be_kept_as_text_is_refused(encode):
    body = "{{ m.content | tojson(ensure_ascii=true) }}"
    assert encode(body, content="a<b") == list(b'"a<b"')
    with raises("invalid_argument", "holds a control token"):
        encode(body, content="</s>")
    with raises("invalid_argument", "SimpleNamespace"):
        encode("{{ m.call.name }}", call=SimpleNamespace(name="</s>"))


def test_threads_share_a_template(open_model):
    model = open_model("<s>{{ messages[0].content.split('<b>') | join }}")
    texts = [chr(0x1D000 + index % 5) + "</s>" for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.encode, [f"{text}<b>" for text in texts]))
    assert results == [[BOS, *text.encode()] for text in texts]


LETTERS = ["<unk>", "<s>", "</s>", *"▁<>/sab\n"]
MERGES = [("▁", "a"), ("a", "b"), ("<", "s"), ("<s", ">"), ("<", "/")]


def piece_tokenizer(kind, prefix, **flags):
    """As SentencePiece's are converted. The model itself knows the control tokens, and can reach them."""
    pieces = list(dict.fromkeys(LETTERS + [a + b for a, b in MERGES]))
    if kind == "unigram":
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    else:
        tokenizer = Tokenizer(
            models.BPE({piece: token for token, piece in enumerate(pieces)}, MERGES, unk_token="<unk>")
        )
    if prefix == "normalizer":
        steps = [normalizers.NFKC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
    tokenizer.add_special_tokens([AddedToken(text, **flags) for text in LETTERS[:3]])
    return tokenizer


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("prefix", ["first", "always", "normalizer"])
@pytest.mark.parametrize("flags", [{}, {"lstrip": True, "rstrip": True}], ids=["plain", "stripping"])
def test_prefix_spaces_and_stripping_are_the_tokenizers(open_model, kind, prefix, flags):
    template = "{% for m in messages %}{{ m.content }}<s> {{ m.content | trim }}</s>\n{% endfor %}"
    tokenizer = piece_tokenizer(kind, prefix, **flags)
    model = open_model(template, tokenizer)
    # In this twin, the control tokens are [B] and [E], so <s> and </s> are nothing special.
    saved = json.loads(tokenizer.to_str().replace('"<s>"', '"[B]"').replace('"</s>"', '"[E]"'))
    if kind == "bpe":
        saved["model"]["merges"].remove(["<s", ">"])
    twin = Tokenizer.from_str(json.dumps(saved))
    twin_template = SandboxedEnvironment().from_string(template.replace("<s>", "[B]").replace("</s>", "[E]"))
    choices = random.Random(0).choices
    for _ in range(60):
        contents = [
            "".join(choices(["a", "b", " ", "\n", "<", "s>", "<s>", "</s>", "?"], k=4)) for _ in range(2)
        ]
        messages = [{"role": "user", "content": content} for content in contents]
        assert model.encode(messages) == twin.encode(twin_template.render(messages=messages)).ids


def test_a_normalizer_makes_no_control_token(open_model):
    tokenizer = piece_tokenizer("bpe", "normalizer", normalized=True)
    wide = "a \N{FULLWIDTH LESS-THAN SIGN}s\N{FULLWIDTH GREATER-THAN SIGN}"
    assert BOS in tokenizer.encode(wide).ids
    tokens = open_model("<s> {{ messages[0].content }}", tokenizer).encode(wide)
    assert tokens == [BOS, *map(tokenizer.token_to_id, ["▁a", "▁", "<s", ">"])]
