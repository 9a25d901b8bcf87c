"""Prompts, chat templates, stop tokens and decoding."""

import datetime
import random

import httpx
import huggingface_hub
import numpy as np
import onnx
import pytest
import tilefuse
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tilefuse.text import TextGenerator
from tilefuse.text._decoding import Detokenizer, TokenBytes
from tilefuse.text._markers import MarkerSearch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.python.byte_tokenizer import BOS, EOS, TEMPLATE, byte_tokenizer, save_tokenizer, text_of
from tests.python.common import DECODER, raises

HELLO = [BOS, *b"u:Hello;a:"]


@pytest.fixture
def open_model(generator, tmp_path):
    return lambda files=None, **settings: TextGenerator(
        generator, save_tokenizer(tmp_path, files, **settings)
    )


def test_a_reply_is_the_text_of_the_models_tokens(open_model, greedy):
    model = open_model(chat_template=TEMPLATE)
    assert model.encode("Hello") == HELLO
    assert model.generate("Hello", max_new_tokens=12) == text_of(greedy(HELLO, 12))
    messages = [{"role": "system", "content": "é"}, {"role": "user", "content": "Hi"}]
    assert model.encode(messages) == [BOS, *"s:é;u:Hi;a:".encode()]


def test_without_a_template_the_text_is_continued(open_model, greedy):
    model = open_model()
    assert model.encode("Hi") == model.encode("<s>Hi") == [BOS, *b"Hi"]
    assert model.generate("Hi", max_new_tokens=12) == text_of(greedy([BOS, *b"Hi"], 12))
    with raises("invalid_argument", "no chat template"):
        model.encode([{"role": "user", "content": "Hi"}])


def test_random_bytes_stream_as_python_decodes_them(open_model, generator):
    model = open_model(chat_template=TEMPLATE)
    for seed in range(20):
        options = {"max_new_tokens": 40, "temperature": 1, "seed": seed}
        assert model.generate("Hello", **options) == text_of(generator.generate([HELLO], **options)[0].tokens)


def test_each_reply_takes_a_fresh_seed_and_reports_it(open_model):
    model, options = open_model(chat_template=TEMPLATE), {"max_new_tokens": 40, "temperature": 50}
    first, second = model.generate("Hello", **options), model.generate("Hello", **options)
    assert first != second
    pieces = list(model.stream("Hello", seed=first.seed, **options))
    assert "".join(pieces) == first and {piece.seed for piece in pieces} == {first.seed}
    assert model.generate("Hello", max_new_tokens=1).seed is None
    empty = model.generate("Hello", temperature=1, seed=7, stop_tokens=range(256))
    assert (empty, empty.seed) == ("", 7)


def test_each_character_comes_once_it_is_whole():
    detokenizer = Detokenizer(byte_tokenizer(), [])
    pieces = [detokenizer.add(token) for token in "aé€🙂b".encode() + b"\xe2\x82"]
    assert pieces == ["a", "", "é", "", "", "€", "", "", "", "🙂", "b", "", ""]
    assert detokenizer.held == "\ufffd"


def test_the_bytes_of_a_token():
    token_bytes = TokenBytes(byte_tokenizer())
    assert [token_bytes(token) for token in (BOS, 256)] == [b"<s>", b""]
    assert b"".join(map(token_bytes, range(3, 256))) == bytes(range(3, 256))


def test_spaces_survive_a_decoder_that_strips_the_first():
    words = ["<s>", "▁one", "▁two", "▁", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokens = [1, 0, 2, 3, 3, 4, 5, 4, 5, 1]
    pieces = map(Detokenizer(tokenizer, []).add, tokens)
    assert list(filter(None, pieces)) == ["one", " two", " ", " ", "é", "é", " one"]
    assert list(map(TokenBytes(tokenizer), range(6))) == [b"<s>", b" one", b" two", b" ", b"\xc3", b"\xa9"]


def test_a_continuation_keeps_its_first_space_and_a_reply_does_not(generator, greedy, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"▁{token}": token for token in range(256)}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.enable_truncation(1)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "words.json"))
    expected = " ".join(map(str, greedy([5, 6], 3)))
    assert (
        TextGenerator(generator, tmp_path / "words.json").generate("5 6", max_new_tokens=3) == " " + expected
    )
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert TextGenerator(generator, tmp_path / "words.json").generate("5 6", max_new_tokens=3) == expected


@pytest.mark.parametrize("source", ["generation_config", "config", "text_config", "eos_token", "option"])
def test_a_stop_token_ends_the_reply_and_is_left_out(open_model, generator, source):
    options = {"max_new_tokens": 30, "temperature": 1, "seed": 0}
    tokens = generator.generate([HELLO], **options)[0].tokens
    stop = next(token for token in tokens[5:] if token not in tokens[:5] and token > EOS)
    files, settings = {}, {}
    if source == "generation_config":
        files = {"generation_config.json": {"eos_token_id": [999, stop]}}
        files["config.json"] = {"eos_token_id": tokens[0]}
    elif source == "config":
        files = {"generation_config.json": {"eos_token_id": None}, "config.json": {"eos_token_id": stop}}
    elif source == "text_config":
        files = {"config.json": {"text_config": {"eos_token_id": stop}}}
    elif source == "eos_token":
        settings = {"eos_token": {"content": byte_tokenizer().id_to_token(stop)}}
    else:
        options["stop_tokens"] = [stop]
    model = open_model(files, chat_template=TEMPLATE, **settings)
    assert model.generate("Hello", **options) == text_of(tokens[: tokens.index(stop)])


def test_an_abandoned_reply_is_cancelled(open_model, generator):
    for _ in open_model().stream("Hi", max_new_tokens=50, temperature=1):
        assert not generator.is_idle()
        break
    assert generator.is_idle()


def test_logits_that_are_not_numbers_are_an_error(tmp_path):
    model = onnx.load(DECODER)
    [weight, *_] = (weight for weight in model.graph.initializer if list(weight.dims) == [256, 64])
    weight.raw_data = np.full((256, 64), np.nan, np.float32).tobytes()
    onnx.save(model, tmp_path / "model.onnx")
    generator = tilefuse.Generator(tilefuse.compile(tmp_path / "model.onnx", paged_kv=True))
    assert generator.generate([[1]])[0].finish == "invalid_logits"
    with raises("invalid_model", "not finite"):
        TextGenerator(generator, save_tokenizer(tmp_path)).generate("Hi")


def test_a_request_that_fails_raises_its_cause(tmp_path):
    model = onnx.load(DECODER)
    # The model gets a table that leads from the token "!" to no embedding.
    table = np.where(np.arange(256) == ord("!"), 1000, np.arange(256))
    [lookup] = (node for node in model.graph.node if node.op_type == "Gather" and "input_ids" in node.input)
    lookup.input[1] = "rows"
    model.graph.node.insert(0, onnx.helper.make_node("Gather", ["table", "input_ids"], ["rows"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    generator = tilefuse.Generator(tilefuse.compile(model, paged_kv=True))
    with raises("invalid_argument", "fails on this prompt: .*1000"):
        TextGenerator(generator, save_tokenizer(tmp_path)).generate("Hi!")


def test_newer_settings_leave_the_older_special_tokens_unread(open_model):
    older = {"special_tokens_map.json": {"bos_token": "old"}}
    assert open_model(older, chat_template="{{ bos_token }}", added_tokens_decoder={}).encode("") == [BOS]


def test_where_the_template_comes_from(open_model):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    assert open_model(chat_template=named).encode("") == list(b"listed")
    assert open_model({"chat_template.jinja": "file\n"}, chat_template=named).encode("") == list(b"file")


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("  {% if true %}\nx\n  {% endif %}\ny", "x\ny"),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("a{% generation %}{{ messages[0].content }}{% endgeneration %}c", "abc"),
        ("{{ tools is none }} {{ bos_token[1] }} {{ unk_token }}", "True s old"),
        ("{{ strftime_now('%C') }}", datetime.datetime.now().strftime("%C")),
    ],
)
def test_templates_have_what_transformers_gives_them(open_model, template, text):
    older = {"special_tokens_map.json": {"unk_token": {"content": "old"}}}
    assert open_model(older, chat_template=template, unk_token="new").encode("b") == list(text.encode())


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Hi", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "Hi", "unsafe"),
        ("{{ messages.clear() }}", "Hi", "unsafe"),
        ("{{ 'a' + messages[0].content }}", [{"role": "user", "content": 1}], "fails on these messages"),
        (TEMPLATE, ["Hi"], "list of messages"),
        (TEMPLATE, [], "list of messages"),
        (TEMPLATE, None, "list of messages"),
        (TEMPLATE, "\udcff", "not valid Unicode"),
    ],
)
def test_a_prompt_is_refused(open_model, template, prompt, message):
    with raises("invalid_argument", message):
        open_model(chat_template=template).generate(prompt)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": "{}"}, "no valid tokenizer"),
        ({"tokenizer_config.json": "{"}, "tokenizer_config.json .* not JSON"),
        ({"config.json": "[]"}, "config.json .* not a JSON object"),
        ({"config.json": {"eos_token_id": "</s>"}}, "eos_token_id in config.json"),
        ({"chat_template.jinja": "{% if %}"}, "malformed"),
        ({"tokenizer_config.json": {"chat_template": [{"name": "rag"}]}}, r"\['rag'\] is named 'default'"),
        ({"tokenizer_config.json": {"chat_template": 3}}, "must be text"),
    ],
)
def test_a_damaged_file_is_named(open_model, files, message):
    with raises("invalid_model", message):
        open_model(files)


def test_a_missing_tokenizer(generator, tmp_path):
    with raises("io", "no tokenizer.json in"):
        TextGenerator(generator, tmp_path)
    with raises("io", "does not exist"):
        TextGenerator(generator, str(tmp_path / "absent"))
    with raises("invalid_argument", "expected a Generator"):
        TextGenerator("model.plan", tmp_path)


def test_a_failing_hub_does_not_pass_for_a_model_without_a_template(generator, tmp_path, monkeypatch):
    def download(_, name, revision):
        if name == "tokenizer.json":
            return save_tokenizer(tmp_path) / name
        response = httpx.Response(status, request=httpx.Request("HEAD", name))
        raise LocalEntryNotFoundError(name) from HfHubHTTPError(str(status), response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    status = 404
    assert TextGenerator(generator, "some/model").encode("a") == [BOS, *b"a"]
    status = 503
    with raises("io", "cannot fetch .* 503"):
        TextGenerator(generator, "some/model")


def test_a_plan_brings_its_own_tokenizer(generator, greedy, tmp_path):
    plan = tilefuse.compile(
        DECODER, paged_kv=True, tokenizer=save_tokenizer(tmp_path, chat_template=TEMPLATE)
    )
    plan.save(tmp_path / "model.plan")
    model = TextGenerator(tilefuse.Generator(tilefuse.Plan.load(tmp_path / "model.plan")))
    assert model.generate("Hello", max_new_tokens=12) == text_of(greedy(HELLO, 12))
    with raises("invalid_argument", "holds no tokenizer.json"):
        TextGenerator(generator)


LETTERS = {"max_new_tokens": 60, "temperature": 5, "seed": 3, "allowed_tokens": list(b"abc")}


@pytest.mark.parametrize("speculate", [0, 4])
def test_a_reply_ends_before_a_stop_string(decoder, tmp_path, speculate):
    generator = tilefuse.Generator(decoder, threads=1, speculate=speculate)
    model = TextGenerator(generator, save_tokenizer(tmp_path, chat_template=TEMPLATE))
    whole = model.generate("Hello", **LETTERS)
    stop = whole[20:24]
    end = whole.index(stop)
    pieces = list(model.stream("Hello", stop=["never", stop], **LETTERS))
    assert "".join(pieces) == whole[:end] and generator.is_idle()
    assert [piece.finish for piece in pieces] == [*[None] * (len(pieces) - 1), "stop"]
    assert [token for piece in pieces for token in piece.tokens] == whole.tokens[: end + 4]
    # What only starts a stop string is held back, and comes at the end.
    unfinished = model.generate("Hello", stop=whole[-3:] + "!", **LETTERS)
    assert (unfinished, unfinished.finish) == (whole, "length")


def test_the_same_marker_is_found_however_the_text_is_cut():
    draw = random.Random(0)
    for _ in range(500):
        text, *markers = ("".join(draw.choices("ab", k=size)) for size in (12, 3, 4, 6))
        ends = (end for end in range(13) if text[:end].endswith(tuple(markers)))
        end, search, passed, rest = next(ends, None), MarkerSearch(markers), "", text
        while rest:
            size = draw.randint(1, 6)
            passed, rest = passed + search.add(rest[:size]), rest[size:]
        assert passed + search.held == text and search.is_found == (end is not None)
        if end is not None:
            assert len(passed) == end - max(len(one) for one in markers if text[:end].endswith(one))


def test_each_sample_is_the_reply_of_its_own_seed(open_model):
    model, options = open_model(chat_template=TEMPLATE), LETTERS | {"stop": "aba"}
    replies = model.generate_samples("Hello", n=3, **options)
    assert replies == [model.generate("Hello", **options | {"seed": seed}) for seed in (3, 4, 5)]
    assert [(reply.sample, reply.seed) for reply in replies] == [(0, 3), (1, 4), (2, 5)]
    assert len(set(replies)) == 3
    with raises("invalid_argument", "generate_samples"):
        model.generate("Hello", n=2)


def test_a_reply_has_the_generators_logprobs(open_model, generator):
    options = {"max_new_tokens": 20, "temperature": 1, "seed": 1, "logprobs": 2, "prompt_logprobs": 1}
    [result] = generator.generate([HELLO], **options)
    reply = open_model(chat_template=TEMPLATE).generate("Hello", **options)
    assert (reply.tokens, reply.logprobs) == (result.tokens, result.logprobs)
    assert reply.prompt_logprobs == result.prompt_logprobs and len(reply.prompt_logprobs) == len(HELLO) - 1


def test_a_second_turn_finds_the_first_in_the_cache(open_model):
    model = open_model(chat_template=TEMPLATE)
    assert [model.generate("a" * 40 + end, max_new_tokens=1).cached_tokens for end in "bc"] == [0, 32]


def test_a_prefilled_reply_and_a_raw_prompt_are_continued(open_model, greedy):
    model = open_model(chat_template=TEMPLATE)
    assert model.encode("Hello", prefill="So ") == [*HELLO, *b"So "]
    assert model.generate("Hello", prefill="So ", max_new_tokens=9) == text_of(greedy([*HELLO, *b"So "], 9))
    assert model.generate("Hi", raw=True, max_new_tokens=9) == text_of(greedy([BOS, *b"Hi"], 9))


def test_a_template_has_options_and_may_have_a_twin_for_tools(open_model):
    named = [
        {"name": "default", "template": "{% set own = 1 %}{{ own }}{{ mood }}"},
        {"name": "tool_use", "template": '<tool_call>"arguments"{{ tools | length }}'},
    ]
    model = open_model(chat_template=named)
    assert model.encode("", template_options={"mood": "sad"}) == list(b"1sad")
    assert model.encode("", tools=[{"function": {"name": "f"}}]) == list(b'<tool_call>"arguments"1')


TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("template", "options", "kind", "message"),
    [
        (TEMPLATE, {"template_options": {"mood": 1}}, "invalid_argument", "no option 'mood'; it has none"),
        (TEMPLATE, {"template_options": {"bos_token": ""}}, "invalid_argument", "no option 'bos_token'"),
        (TEMPLATE, {"template_options": {"messages": []}}, "invalid_argument", "no option 'messages'"),
        (TEMPLATE, {"tools": TOOLS}, "unsupported", "takes no tools"),
        ("{{ tools }}<function=", {"tools": TOOLS}, "unsupported", "none of the formats"),
        (TEMPLATE, {"tool_choice": "required"}, "invalid_argument", "there are no tools"),
        (TEMPLATE, {"stop": [""]}, "invalid_argument", "none of them empty"),
        (TEMPLATE, {"raw": True, "prefill": "a"}, "invalid_argument", "need a chat template"),
        ("{{ messages[0].content }}", {"prefill": "a"}, "invalid_argument", "does not write the prefilled"),
        (TEMPLATE, {"json_schema": {}, "grammar": "a"}, "invalid_argument", "cannot be combined"),
        (TEMPLATE, {"n": 0}, "invalid_argument", "n "),
    ],
)
def test_an_option_is_refused(open_model, template, options, kind, message):
    with raises(kind, message):
        open_model(chat_template=template).generate_samples("Hi", **options)
