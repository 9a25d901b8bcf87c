from tests.python import random_decoders


def test_thousands_of_decoders_page_to_the_unpaged_tokens_or_are_refused():
    random_decoders.check(range(120, 3120))
