import numpy as np
import tilefuse

from tests.python.checkpoints.variants import NEW_TOKENS, PROMPT


def feed_of(plan, tokens):
    """For a plan that is not paged, at the start of a sequence."""
    pasts = {
        one.name: np.zeros([1, *(0 if isinstance(size, str) else size for size in one.shape[1:])], one.dtype)
        for one in plan.inputs
    }
    return pasts | {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}


def logits_of(model, tokens=PROMPT):
    plan = tilefuse.compile(model, paged_kv=False)
    return tilefuse.Session(plan, threads=1).run(feed_of(plan, tokens))["logits"][0]


def tokens_of(plan, prompts=(PROMPT,), **options):
    generator = tilefuse.Generator(plan, threads=1, **options)
    return [result.tokens for result in generator.generate(prompts, max_new_tokens=NEW_TOKENS)]
