"""SmolLM2's name and tokenizer, and model-written prompts for it."""

from __future__ import annotations

import json
from functools import lru_cache

from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

from models.fetch import fetch_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each calls for a long answer.
QUESTIONS = (
    "Explain how rain forms, step by step.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Describe daily life in ancient Rome.",
    "Give me a recipe for vegetable soup.",
    "What should I think about before adopting a dog?",
    "Write a letter that asks a landlord to repair the heating.",
    "How do vaccines train the immune system?",
)


@lru_cache(None)
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(fetch_file(SMOLLM, "tokenizer.json")))


@lru_cache(None)
def chat_prompt(question: str) -> tuple[int, ...]:
    template = json.loads(fetch_file(SMOLLM, "tokenizer_config.json").read_text())["chat_template"]
    messages = [{"role": "user", "content": question}]
    text = SandboxedEnvironment().from_string(template).render(messages=messages, add_generation_prompt=True)
    return tuple(tokenizer().encode(text).ids)
