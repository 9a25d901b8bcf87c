"""Alternates `tilefuse serve` and llama.cpp's server on SmolLM2 in int4, and prints a Markdown table."""

from __future__ import annotations

import argparse
import itertools
import os
import random
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import tilefuse
from tilefuse.checkpoints import Checkpoint

from bench.contenders import Command, Stage
from bench.generation.gguf_files import write_gguf
from bench.report.page import print_row
from bench.serving.client import BANNED, Timing, complete, is_ready
from bench.setting import describe_setting
from models.llama import export
from models.sentences import SENTENCES
from models.smollm import SMOLLM, tokenizer
from tools.environment import ensure_clients, ensure_llama_server

CLIENTS, REQUESTS_EACH, PROMPT_TOKENS, NEW_TOKENS = 16, 2, 32, 64
LONG_PROMPT_TOKENS, ALONE_TOKENS = 2000, 256
# llama.cpp gives each client a fixed share of its cache.
SLOT_TOKENS = 2048

THROUGHPUT = f"{CLIENTS} clients, tokens/s"
FIRST_TOKEN = f"{CLIENTS} clients, 95th percentile to the first token, ms"
NEW_PROMPT = f"A new prompt of {LONG_PROMPT_TOKENS:,} tokens, ms to the first token"
REPEATED_PROMPT = "The same prompt again, ms to the first token"
ALONE = "One client, tokens/s"


class Prompts:
    """Shuffled words. No two start alike, so no cache helps."""

    def __init__(self) -> None:
        self._words = tokenizer().encode(" ".join(SENTENCES)).ids
        self._firsts, self._random = itertools.count(1000), random.Random(0)

    def new(self, length: int) -> list[int]:
        return [next(self._firsts), *self._random.choices(self._words, k=length - 1)]


def start(stage: Stage, command: Command) -> int:
    """Gives the port of a server that runs until the stage ends."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port: int = spare.getsockname()[1]
    log = stage.new_folder() / "log"
    words = [*command, "--host", "127.0.0.1", "--port", str(port), "--threads", stage.threads]
    variables = {name: value for name, value in os.environ.items() if name != "TILEFUSE_API_KEY"}
    with log.open("w") as file:
        process = stage.enter_context(subprocess.Popen(words, stdout=file, stderr=file, env=variables))
    stage.callback(process.terminate)
    while not is_ready(port):
        if process.poll() is not None:
            sys.exit(f"{command[0]} did not start:\n{log.read_text()}")
        time.sleep(0.2)
    return port


def measure(
    port: int, crowd: list[list[int]], long: list[int], alone: list[int]
) -> Iterator[tuple[str, float]]:
    def ask(prompt: list[int]) -> Timing:
        return complete(port, prompt, NEW_TOKENS)

    with ThreadPoolExecutor(CLIENTS) as pool:
        begin = time.perf_counter()
        timings = list(pool.map(ask, crowd))
        yield THROUGHPUT, len(crowd) * NEW_TOKENS / (time.perf_counter() - begin)
    yield FIRST_TOKEN, 1000 * float(np.percentile([timing.first_token_seconds for timing in timings], 95))
    for row in NEW_PROMPT, REPEATED_PROMPT:
        yield row, 1000 * complete(port, long, 1).first_token_seconds
    yield ALONE, ALONE_TOKENS / complete(port, alone, ALONE_TOKENS).seconds


def library_rate(generator: tilefuse.Generator, prompt: list[int]) -> float:
    begin = time.perf_counter()
    [result] = generator.generate([prompt], max_new_tokens=ALONE_TOKENS, logit_bias=BANNED)
    return len(result.tokens) / (time.perf_counter() - begin)


def print_table(figures: dict[str, dict[str, list[float]]], library: list[float]) -> None:
    ours, *peers = figures.values()
    print_row(["", "tilefuse", "llama.cpp", "Times better"])
    print_row(["---"] * 4)
    for row, own in ours.items():
        is_rate = row in (THROUGHPUT, ALONE)
        theirs = (max if is_rate else min)((peer[row] for peer in peers), key=median)
        ratio = median(a / b if is_rate else b / a for a, b in zip(own, theirs))
        print_row([row, f"{median(own):,.0f}", f"{median(theirs):,.0f}", f"{ratio:.2f}"])
    sooner = median(np.divide(ours[NEW_PROMPT], ours[REPEATED_PROMPT]))
    share = median(np.divide(ours[ALONE], library))
    print(f"\nA repeated prompt starts {sooner:.0f} times sooner than a new one.")
    print(f"One client gets {share:.0%} of the library's {median(library):.0f} tokens/s.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench serving", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--llama-server", type=Path, help="default: one built here, which takes many minutes once"
    )
    arguments = parser.parse_args()
    ensure_clients()
    llama_server = arguments.llama_server or ensure_llama_server()
    version = subprocess.run([llama_server, "--version"], capture_output=True, text=True, check=True)
    print(f"{describe_setting(f'{arguments.threads} threads', False)}; {arguments.rounds} rounds")
    print("llama-server", " ".join((version.stdout + version.stderr).split()), end="\n\n")

    with Stage(arguments.threads) as stage:
        plan, plan_file = _compile(stage), stage.new_folder() / "smollm.plan"
        plan.save(plan_file)
        gguf_file = plan_file.with_suffix(".gguf")
        write_gguf(Checkpoint(SMOLLM), gguf_file, has_tokenizer=True)
        llama: Command = [llama_server, "--model", gguf_file, "--offline", "--no-ui"]
        llama += ["--parallel", str(CLIENTS), "--ctx-size", str(CLIENTS * SLOT_TOKENS)]
        ports = {"tilefuse": start(stage, [sys.executable, "-m", "tilefuse.serve", plan_file])}
        ports |= {flash: start(stage, [*llama, "--flash-attn", flash]) for flash in ("on", "off")}
        generator, prompts = tilefuse.Generator(plan, threads=arguments.threads), Prompts()

        library_rate(generator, prompts.new(PROMPT_TOKENS))
        for port in ports.values():
            complete(port, prompts.new(PROMPT_TOKENS), NEW_TOKENS)
        figures: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in ports}
        library = []
        for _ in range(arguments.rounds):
            crowd = [prompts.new(PROMPT_TOKENS) for _ in range(CLIENTS * REQUESTS_EACH)]
            long, alone = prompts.new(LONG_PROMPT_TOKENS), prompts.new(PROMPT_TOKENS)
            for name, port in reversed(ports.items()):
                for row, figure in measure(port, crowd, long, alone):
                    figures[name][row].append(figure)
            library.append(library_rate(generator, alone))
    print_table(figures, library)


def _compile(stage: Stage) -> tilefuse.Plan:
    """Calibrated codes would run at the same speed."""
    return tilefuse.compile(
        export(SMOLLM, stage.new_folder()),
        paged_kv=True,
        kv_type="float16",
        quantize="int4",
        rounding="nearest",
        activations="int8",
        tokenizer=SMOLLM,
    )


if __name__ == "__main__":
    main()
