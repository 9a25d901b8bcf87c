from tests.python import random_decoders


def test_a_decoder_pages_to_the_unpaged_tokens_or_is_refused():
    random_decoders.check(range(120))
