"""A tiny T5, whose prompt goes to its encoder."""

import tilefuse
from tilefuse.text import TextGenerator
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.python.byte_tokenizer import save_tokenizer
from tests.python.common import EXPORTS
from tests.real.serving.server import serving

T5 = EXPORTS / "t5" / "decoder_model_merged.onnx"


def test_the_library_and_the_server_give_the_prompt_to_the_encoder(tmp_path):
    generator = tilefuse.Generator(tilefuse.compile(T5, paged_kv=True), threads=1)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(generator.vocabulary_size)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A 1", special_tokens=[("1", 1)])
    files = {"tokenizer.json": words.to_str(), "generation_config.json": {"decoder_start_token_id": 0}}
    folder = save_tokenizer(tmp_path, files, model_max_length=4)
    [result] = generator.generate(
        [[0]], encoder_inputs={"input_ids": [5, 6, 7, 1]}, max_new_tokens=6, logprobs=0
    )

    reply = TextGenerator(generator, folder).generate("5 6 7", max_new_tokens=6, logprobs=0)
    assert (reply, reply.logprobs) == (" ".join(map(str, result.tokens)), result.logprobs)
    with serving(T5, "--tokenizer", folder) as server:
        response = server.complete(prompt="5 6 7", max_tokens=6, logprobs=0)
        assert response["choices"][0]["logprobs"]["token_logprobs"] == [
            one.logprob for one in result.logprobs
        ]
        assert (response["choices"][0]["text"], response["usage"]["prompt_tokens"]) == (reply, 4)
        error = server.http.post("/v1/completions", json={"prompt": "5 6 7 8"}).json()["error"]
        assert error["code"] == "context_length_exceeded"
