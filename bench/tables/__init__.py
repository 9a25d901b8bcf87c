"""Every comparison that is measured, in the tables that show them."""

from bench.tables import costs, floats, generation, quantized, ranks

TABLES = [
    floats.float32(),
    quantized.int8_activations(),
    *quantized.quantized_minilm(),
    generation.dense(),
    generation.first_token(),
    generation.batch(),
    generation.int8_cache(),
    generation.two_ranks(),
    generation.experts_and_hybrids(),
    generation.compiling(),
    floats.media(),
    costs.growth(),
    costs.loading(),
    quantized.float_activations(),
    quantized.formats(),
    quantized.examples(),
    *costs.embedding(),
    costs.compiling(),
    ranks.tensor_parallel(),
    ranks.overlap(),
    ranks.all_reduces(),
]
