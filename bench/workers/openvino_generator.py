"""Generates with openvino-genai, in a process of its own."""

from __future__ import annotations

import argparse

import numpy as np
import openvino
import openvino_genai

from bench.workers.generation import Generation, main, make_parser


class Decoder:
    """Paged attention is its default, and so is bfloat16 arithmetic where the CPU has that."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = len(arguments.prompt)
        self.pipeline = openvino_genai.LLMPipeline(
            arguments.model,
            "CPU",
            scheduler_config=scheduler,
            PERFORMANCE_HINT="LATENCY",
            INFERENCE_NUM_THREADS=arguments.threads,
            DYNAMIC_QUANTIZATION_GROUP_SIZE=32,
            KV_CACHE_PRECISION="f16",
        )

    def generate(self, prompt: list[int], new_tokens: int) -> Generation:
        """By its own clock, since a callback for each token would slow it."""
        options = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        result = self.pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), options)
        metrics = result.perf_metrics
        decode_seconds = sum(metrics.raw_metrics.m_durations) / 1e6
        return Generation(result.tokens[0], metrics.get_ttft().mean / 1e3, decode_seconds)


if __name__ == "__main__":
    main(make_parser(), Decoder)
