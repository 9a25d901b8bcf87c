"""A tokenizer whose tokens are a text's UTF-8 bytes, so that Python's own codec can check it."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS = 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role[0] }}:{{ message.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# It asks for calls as Hermes and Qwen do, and has an option.
TOOL_TEMPLATE = (
    "{{ bos_token }}{% if tools %}t:{{ tools | tojson }};{% endif %}{% if mood %}m:{{ mood }};{% endif %}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
TOOL_TAGS = "<tool_call>", "</tool_call>", "<think>"


def byte_tokenizer(tags=(), special=()):
    """The added `tags`, and then the `special` ones, take the place of the bytes from 3 up."""
    # ByteLevel spells a byte as itself if that is visible, and otherwise as the next letter from 256 up.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(letter for letter in alphabet if ord(letter) >= 256))
    letters = [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]
    letters[BOS], letters[EOS] = "<s>", "</s>"
    letters[3 : 3 + len(tags) + len(special)] = [*tags, *special]
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    tokenizer.add_tokens(list(tags))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def save_tokenizer(folder, files=None, **settings):
    """`settings` go into tokenizer_config.json, and `files` beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    for name, content in ({"tokenizer_config.json": {"bos_token": "<s>"} | settings} | (files or {})).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def text_of(tokens):
    return bytes(token for token in tokens if token not in (BOS, EOS)).decode(errors="replace")
