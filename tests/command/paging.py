"""What the tests of --paged-kv and generate share."""

import json

import numpy as np

from tests.command.decoders import softmax

UNPAGED = "It generates one sequence at a time, since its cache cannot be paged: "


def draw_prompts(vocabulary, *lengths):
    random = np.random.default_rng(1)
    return [random.integers(vocabulary, size=length).tolist() for length in lengths]


def prompt_flags(prompts):
    return [f"--prompt={','.join(map(str, prompt))}" for prompt in prompts]


def report_of(tilefuse, prompts, count, *flags, file="model.plan"):
    """What generate prints as JSON. With a count of None, it decides for itself."""
    limit = [] if count is None else ["--max-new-tokens", count]
    return json.loads(tilefuse("generate", file, *prompt_flags(prompts), *limit, "--json", *flags).stdout)


def tokens_in(report):
    return [sequence["tokens"] for sequence in report["sequences"]]


def generate(*arguments, **options):
    """The new tokens of each prompt."""
    return tokens_in(report_of(*arguments, **options))


def assert_greedy(logits_of, prompts, results, count, tolerance=1e-4):
    """Each new token is the likeliest after those before it, but for what rounding can decide."""
    for prompt, tokens in zip(prompts, results, strict=True):
        assert len(tokens) == count
        logits = logits_of(prompt + tokens[:-1])[len(prompt) - 1 :]
        losses = logits.max(-1) - logits[np.arange(count), tokens]
        assert losses.max() <= tolerance, f"new token {np.argmax(losses > tolerance)} after {len(prompt)}"


def scored(tilefuse, prompts, count, *flags, **options):
    """The report, with the log-probability of each new token. Those show what is too slight to change one."""
    return report_of(tilefuse, prompts, count, "--logprobs", 0, *flags, **options)


def logprobs_in(report):
    return [[one["logprob"] for one in sequence["logprobs"]] for sequence in report["sequences"]]


def assert_scored(decoder, prompts, report, count, tolerance=2e-4):
    """The tokens are NumPy's, with its log-probabilities."""

    def logits_of(tokens):
        # Each token is picked from the sequence as it was then, which may still have been short.
        short = decoder.logits(tokens[: decoder.short_length or None])
        return (
            short if len(short) == len(tokens) else np.vstack([short, decoder.logits(tokens)[len(short) :]])
        )

    for prompt, tokens, logprobs in zip(prompts, tokens_in(report), logprobs_in(report), strict=True):
        expected = np.log(softmax(logits_of(prompt + tokens[:-1])[len(prompt) - 1 :]))
        assert len(tokens) == count
        np.testing.assert_allclose(logprobs, expected[np.arange(count), tokens], rtol=0, atol=tolerance)
        np.testing.assert_allclose(logprobs, expected.max(-1), rtol=0, atol=tolerance)


class Step:
    """One run of a paged plan. The pools are NaN but for the pasts, and blocks lie in any order.

    `tokens` has each sequence's new tokens, and `pasts` its caches by name, as [heads, positions, width].
    """

    def __init__(self, tilefuse, folder, tokens, pasts=None, block_size=16, file="model.plan"):
        self.tilefuse, self.folder, self.file = tilefuse, folder, file
        pasts = pasts or [{} for _ in tokens]
        starts = [next((cache.shape[1] for cache in past.values()), 0) for past in pasts]
        rows = np.repeat(np.arange(len(tokens)), [len(new) for new in tokens])
        positions = np.concatenate([start + np.arange(len(new)) for start, new in zip(starts, tokens)])
        table_width = positions.max() // block_size + 2
        blocks = len(tokens) * table_width
        tables = np.random.default_rng(2).permutation(blocks).reshape(len(tokens), table_width)
        self.inputs = {
            "input_ids": np.concatenate(tokens),
            "input_positions": positions,
            "seq_lens": positions + 1,
            "slot_mapping": tables[rows, positions // block_size] * block_size + positions % block_size,
            "table_rows": rows,
            "block_tables": tables,
            "logit_rows": np.arange(len(rows)),
        }
        for pool in json.loads(tilefuse("inspect", file, "--json").stdout)["inputs"]:
            name, shape = pool["name"], pool["shape"]
            if name in self.inputs:
                continue
            holds_keys = isinstance(shape[2], int)
            cache = np.full(
                (shape[0], blocks, block_size, shape[2 if holds_keys else 3]), np.nan, pool["type"]
            )
            for table, past, start in zip(tables, pasts, starts):
                if start:
                    cache[:, table[np.arange(start) // block_size], np.arange(start) % block_size] = past[
                        name
                    ]
            self.inputs[name] = np.ascontiguousarray(cache.swapaxes(2, 3)) if holds_keys else cache

    def _run(self, flags, changes, status):
        np.savez(self.folder / "step.npz", **(self.inputs | changes))
        return self.tilefuse("run", self.file, "-i", "step.npz", "-o", "step", *flags, status=status)

    def run(self, *flags, **changes):
        """Gives the logits."""
        self._run(flags, changes, 0)
        return np.load(self.folder / "step" / "logits.npy")

    def refusal(self, **changes):
        return self._run([], changes, 1).stderr
