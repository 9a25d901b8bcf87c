"""A text encoder with its tokenizer and pooling."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilefuse import Error, Plan, Session
from tilefuse.serve._errors import HttpError
from tilefuse.serve._pooling import Pooling, Vectors
from tilefuse.text._files import ModelFiles
from tilefuse.text._tokenizer import frame, load_tokenizer, read_settings, token_named, tokenize

_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_STATES = "last_hidden_state", "token_embeddings"
# sentence-transformers' own exports have the pooling in their graph.
POOLED_OUTPUT = "sentence_embedding"


def takes_text(plan: Plan) -> bool:
    names = {info.name for info in plan.inputs}
    is_dynamic = all(len(info.shape) == 2 and isinstance(info.shape[1], str) for info in plan.inputs)
    return "input_ids" in names and names <= _INPUTS and is_dynamic


class Encoder:
    def __init__(self, plan: Plan, session: Session, files: ModelFiles, pooling: Pooling) -> None:
        if not takes_text(plan):
            raise Error(
                "unsupported", f"for embeddings, the inputs must be among {sorted(_INPUTS)}, of any length"
            )
        self._session, self._pooling, self._inputs = session, pooling, plan.inputs
        self._output = _output_of(plan, pooling)
        settings, config = read_settings(files), files.settings("config.json")
        self._tokenizer = load_tokenizer(files, settings)
        self._vocabulary_size = self._tokenizer.get_vocab_size()
        self._before, self._after = frame(self._tokenizer, settings)
        self._padding = token_named(self._tokenizer, settings, "pad_token") or 0
        limits = settings.get("model_max_length"), config.get("max_position_embeddings")
        self._max_tokens = pooling.max_tokens or min(filter(None, limits), default=8192)
        has_mask = any(info.name == "attention_mask" for info in plan.inputs)
        self.can_batch = has_mask and all(isinstance(info.shape[0], str) for info in plan.inputs)

    def encode(self, given: str | list[int]) -> list[int]:
        if given == "":
            raise HttpError(400, "input: a text is empty", param="input")
        if isinstance(given, str):
            text = (self._pooling.prompt + given).strip()
            tokens = tokenize(self._tokenizer, text.lower() if self._pooling.lowers_case else text).ids
            given = [*self._before, *tokens, *self._after]
        if not given or max(given) >= self._vocabulary_size:
            raise HttpError(400, "input: it has no tokens, or some that are not this model's", param="input")
        if len(given) > self._max_tokens:
            problem = f"this model's maximum context length is {self._max_tokens} tokens"
            problem += f", but an input has {len(given)}"
            raise HttpError(400, problem, param="input", code="context_length_exceeded")
        return given

    def embed(self, batch: Sequence[list[int]]) -> list[Vectors]:
        lengths = np.array([len(tokens) for tokens in batch])
        positions = np.tile(np.arange(lengths.max()), (len(batch), 1))
        mask = positions < lengths[:, None]
        ids = np.full(mask.shape, self._padding)
        ids[mask] = np.concatenate(batch)
        known = {
            "input_ids": ids,
            "attention_mask": mask,
            "token_type_ids": 0 * ids,
            "position_ids": positions,
        }
        outputs = self._session.run({info.name: known[info.name].astype(info.dtype) for info in self._inputs})
        states = outputs[self._output].astype(np.float32, copy=False)
        if self._output != POOLED_OUTPUT:
            states = [self._pooling(rows[:length]) for rows, length in zip(states, lengths)]
        return list(states)

    def finish(self, vector: Vectors, dimensions: int | None) -> Vectors:
        """Keeps the first `dimensions`, and then normalizes if the model does."""
        if (dimensions or 0) > len(vector):
            raise HttpError(400, f"dimensions: this model has only {len(vector)}", param="dimensions")
        if not np.isfinite(vector).all():
            raise Error("invalid_model", "the model's output is not finite")
        vector = vector[:dimensions]
        return vector / max(float(np.linalg.norm(vector)), 1e-12) if self._pooling.normalizes else vector


def _output_of(plan: Plan, pooling: Pooling) -> str:
    ranks = {info.name: len(info.shape) for info in plan.outputs}
    if ranks.get(POOLED_OUTPUT) == 2 and (pooling.unsupported or not pooling.modes):
        return POOLED_OUTPUT
    if pooling.unsupported:
        problem = f"the model's pooling has {pooling.unsupported}, which is not implemented"
        raise Error("unsupported", f"{problem}; export it with the output {POOLED_OUTPUT!r}")
    states = [name for name in _STATES if name in ranks] or [name for name in ranks if ranks[name] == 3]
    if not states or states[0] == "logits":
        raise Error("unsupported", f"for embeddings, the model needs an output such as {_STATES[0]!r}")
    return states[0]
