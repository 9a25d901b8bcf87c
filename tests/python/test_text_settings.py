"""The files beside tokenizer.json."""

import json

import huggingface_hub
import pytest
from tilefuse.text import TextGenerator
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.python.byte_tokenizer import BOS, EOS, TEMPLATE, byte_tokenizer, save_tokenizer, text_of
from tests.python.common import raises


@pytest.fixture
def open_model(generator, tmp_path):
    return lambda files=None, **settings: TextGenerator(
        generator, save_tokenizer(tmp_path, files, **settings)
    )


@pytest.mark.parametrize(
    ("processor", "settings", "tokens"),
    [
        ("$A", {}, [97]),
        ("$A", {"add_bos_token": True}, [BOS, 97]),
        ("<s> $A", {"add_bos_token": True}, [BOS, 97]),
        ("<s> $A", {"add_bos_token": False}, [97]),
        ("<s> $A", {"add_eos_token": True}, [BOS, 97, EOS]),
        ("<s> $A </s>", {"add_bos_token": None}, [BOS, 97, EOS]),
        ("<s> $A </s>", {"add_eos_token": False}, [BOS, 97]),
        ("$A", {"add_prefix_space": True}, [32, 97]),
        ("$A", {"add_bos_token": True, "chat_template": "{{ messages[0].content }}"}, [97]),
    ],
)
def test_what_is_added_to_a_text(open_model, processor, settings, tokens):
    tokenizer = byte_tokenizer()
    special = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing(single=processor, special_tokens=special)
    assert (
        open_model({"tokenizer.json": tokenizer.to_str()}, eos_token="</s>", **settings).encode("a") == tokens
    )


def test_a_text_to_continue_may_hold_control_tokens(open_model):
    assert open_model().encode("a</s>") == [BOS, 97, EOS]
    assert open_model(split_special_tokens=True).encode("a</s>") == [BOS, *b"a</s>"]


def test_tokens_that_only_the_settings_list_have_their_ids_and_flags(open_model):
    listed = {
        "300": {"content": "word", "special": False},
        "256": {"content": "<|end|>", "special": True},
        "2": {"content": "</s>", "special": True, "rstrip": True},
    }
    model = open_model(added_tokens_decoder=listed, chat_template="{{ messages[0].content }}<|end|></s> a")
    assert model.encode("word<|end|>") == [300, *b"<|end|>", 256, EOS, 97]


def test_older_files_list_tokens_too(open_model):
    files = {
        "added_tokens.json": {"<a>": 257, "<b>": 256},
        "special_tokens_map.json": {"additional_special_tokens": [{"content": "<a>", "lstrip": True}]},
    }
    assert open_model(files).encode(" <a><b>") == [BOS, 257, 256]
    assert open_model(files, chat_template="{{ messages[0].content }}").encode("<a><b>") == [*b"<a>", 256]


def test_a_named_token_of_the_vocabulary_is_matched_whole(open_model):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "<img>": 2}))
    settings = {"extra_special_tokens": {"image_token": "<img>"}, "chat_template": "<s>a{{ image_token }}"}
    assert open_model({"tokenizer.json": tokenizer.to_str()}, **settings).encode("") == [1, 0, 2]


def test_no_prefix_space_and_no_dropout(open_model):
    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1, "aa": 2}, [("a", "a")], dropout=1.0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    assert open_model({"tokenizer.json": tokenizer.to_str()}, add_prefix_space=False).encode("aa") == [2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"added_tokens_decoder": {"97": {"content": "<new>"}}}, "'<new>' the id 97"),
        ({"added_tokens_decoder": {"256": {"content": "</s>"}}}, "'</s>' the id 256"),
        ({"added_tokens_decoder": {"4000000000": {"content": "<new>"}}}, "the id 4000000000"),
        ({"added_tokens_decoder": {"256": {}}}, "malformed"),
        ({"added_tokens_decoder": []}, "malformed"),
        ({"eos_token": {"text": "</s>"}}, "malformed"),
        ({"add_eos_token": True}, "no eos_token"),
    ],
)
def test_settings_that_do_not_fit_are_refused(open_model, settings, message):
    with raises("invalid_model", message):
        open_model(**settings)


def test_a_byte_order_mark_is_no_text(open_model, tmp_path):
    for name, text in ("chat_template.jinja", "a"), ("config.json", "{}"):
        (tmp_path / name).write_text(text, encoding="utf-8-sig")
    assert open_model().encode("") == [97]


def test_a_processors_template_counts(open_model):
    assert open_model({"chat_template.json": {"chat_template": "a"}}).encode("") == [97]


def test_a_lost_file_does_not_pass_for_one_that_the_model_lacks(open_model, tmp_path):
    with raises("invalid_model", "tokenizer_config.json .* not JSON"):
        open_model({"tokenizer_config.json": ""})
    (tmp_path / "chat_template.jinja").symlink_to("deleted")
    with raises("io", "chat_template.jinja"):
        open_model()


def test_offline_a_file_that_was_never_fetched_may_exist(generator, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--some--model", "0" * 40

    def write(name, text=""):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)

    write("refs/main", commit)
    write(f"snapshots/{commit}/tokenizer.json", byte_tokenizer().to_str())
    for name in "tokenizer_config.json", "chat_template.jinja":
        with raises("io", f"cache has no {name}"):
            TextGenerator(generator, "some/model")
        write(f".no_exist/{commit}/{name}")
    assert TextGenerator(generator, "some/model").encode("a") == [BOS, 97]
    listing = {"generation_config.json": {"size": 2, "blob_id": "1" * 40}}
    write(f"trees/{commit}.json", json.dumps({"format_version": 1, "files": listing}))
    with raises("io", "cache has no generation_config.json"):
        TextGenerator(generator, "some/model")


@pytest.mark.parametrize(
    ("config", "given", "used"),
    [
        (
            {"do_sample": True, "temperature": 3, "top_p": 0.9},
            {},
            {"temperature": 3, "top_k": 50, "top_p": 0.9},
        ),
        ({"do_sample": True, "top_k": 9}, {"top_k": 2}, {"temperature": 1, "top_k": 2}),
        ({"do_sample": True, "top_k": None, "temperature": None}, {}, {"temperature": 1}),
        (
            {"temperature": 3, "min_p": 0, "num_beams": 1, "max_length": 2, "transformers_version": "5"},
            {},
            {},
        ),
        ({"do_sample": True, "top_k": 2, "repetition_penalty": 1.1}, {"temperature": 2}, {"temperature": 2}),
        ({"do_sample": True}, {"temperature": 0}, {}),
        ({"do_sample": True, "top_k": 0, "min_p": 0.9}, {}, {"temperature": 1, "min_p": 0.9}),
        ({"repetition_penalty": 3, "min_p": 0.9}, {}, {"repetition_penalty": 3}),
        ({"repetition_penalty": 3}, {"repetition_penalty": 1}, {}),
        ({"suppress_tokens": list(range(250))}, {"logit_bias": {97: 9}}, {"allowed_tokens": range(250, 256)}),
    ],
)
def test_without_a_temperature_the_model_says_how_to_sample(open_model, generator, config, given, used):
    model = open_model({"generation_config.json": config}, chat_template=TEMPLATE)
    [result] = generator.generate([model.encode("Hi")], max_new_tokens=30, seed=1, **used)
    assert model.generate("Hi", max_new_tokens=30, seed=1, **given) == text_of(result.tokens)


@pytest.mark.parametrize(
    "config",
    [{"encoder_repetition_penalty": 1.1}, {"num_beams": 2}, {"forced_bos_token_id": 0}, {"novel": True}],
)
def test_a_way_to_choose_tokens_that_is_not_implemented_is_refused(open_model, config):
    with raises("unsupported", f"sets {next(iter(config))}=.* give a temperature"):
        open_model({"generation_config.json": config}).generate("Hi")
