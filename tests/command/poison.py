"""A decoder that fails on one token."""

import numpy as np

from tests.command.decoders import Decoder

POISONED = Decoder(attention_gain=0.2)
CAUSE = "1000000"  # The index that its error names.


def compile_with_poison(build, poison, *flags):
    """The decoder, but that the token `poison` makes it look up a row that does not exist."""
    rows = np.arange(POISONED.vocabulary)
    rows[poison] = int(CAUSE)
    edit = (
        "embedded = Gather(embedding, input_ids)",
        "at = Gather(rows, input_ids) embedded = Gather(embedding, at)",
    )
    POISONED.build(build, edit, tensors={"rows": rows}).compile("--paged-kv", *flags)
