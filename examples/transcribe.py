"""Transcribes a WAV file with whisper.

    python examples/transcribe.py speech.wav [--language de] [--model Xenova/whisper-base]

The model is Optimum's ONNX export, as a name on Hugging Face's hub or a folder.
"""

from __future__ import annotations

import argparse
import json
import math
import wave
from pathlib import Path

import numpy as np
import tilefuse
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

RATE = 16_000
WINDOW = 30 * RATE  # The encoder takes just this many samples.
FRAME, HOP = 400, 160
DECODER = "decoder_model_merged.onnx"


def read_wav(path: Path) -> NDArray[np.float64]:
    """Gives one channel at whisper's rate."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise ValueError("its samples do not have 16 bits")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16).reshape(-1, file.getnchannels())
        count = len(frames) * RATE // file.getframerate()
    if count == 0:
        raise ValueError("it holds no sound")
    # The inverse transform drops the frequencies that the new rate cannot hold.
    return np.fft.irfft(np.fft.rfft(frames.mean(1) / 2**15, norm="forward"), count, norm="forward")


def mel_filters(bands: int) -> NDArray[np.float64]:
    """Triangles of equal area on Slaney's scale, which is linear up to 15 mels, or 1 kHz."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(RATE / 2000) / step, bands + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, np.exp(step * (mels - 15)))
    frequencies = np.fft.rfftfreq(FRAME, 1 / RATE)
    triangles = (edges[band : band + 3] for band in range(bands))
    return np.array([np.interp(frequencies, at, [0, 2 / (at[2] - at[0]), 0]) for at in triangles])


def log_mel(samples: NDArray[np.float64], bands: int) -> NDArray[np.float32]:
    """The encoder's input for up to one window of samples, as [bands, frames]."""
    padded = np.pad(np.pad(samples, (0, WINDOW - len(samples))), FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters(bands) @ power.T, 1e-10))
    return np.asarray(np.maximum(levels, levels.max() - 8) / 4 + 1, np.float32)


def find_decoder(model: str) -> Path:
    """The compiler looks for the encoder and the tokenizer beside it."""
    if Path(model).is_dir():
        return next(Path(model).glob(f"*/{DECODER}"), Path(model, DECODER))
    for name in "tokenizer.json", "config.json", "generation_config.json", "onnx/encoder_model.onnx":
        hf_hub_download(model, name)
    return Path(hf_hub_download(model, f"onnx/{DECODER}"))


def transcribe(plan: tilefuse.Plan, samples: NDArray[np.float64], language: str) -> list[str]:
    """Gives the text of each window. They are decoded in one batch."""
    tokenizer = Tokenizer.from_str(plan.files["tokenizer.json"].decode())
    bands = json.loads(plan.files["config.json"])["num_mel_bins"]
    settings = json.loads(plan.files["generation_config.json"])
    vocabulary = tokenizer.get_vocab()
    if f"<|{language}|>" not in vocabulary:
        raise ValueError(f"the model knows no language {language!r}")
    task = ["startoftranscript", language, "transcribe", "notimestamps"]
    prompt = [vocabulary[f"<|{word}|>"] for word in task]

    generator = tilefuse.Generator(plan)
    windows: dict[int, list[int]] = {}
    for start in range(0, len(samples), WINDOW):
        sequence = generator.add(
            prompt,
            encoder_inputs={"input_features": log_mel(samples[start : start + WINDOW], bands)},
            stop_tokens=[settings["eos_token_id"]],
            logit_bias=dict.fromkeys(settings["suppress_tokens"], -math.inf),
        )
        windows[sequence] = []
    while not generator.is_idle():
        for progress in generator.step():
            if progress.finish not in (None, "stop", "length"):
                raise ValueError(progress.error or progress.finish)
            windows[progress.sequence] += progress.tokens
    return [tokenizer.decode(tokens).strip() for tokens in windows.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wav", type=Path, help="16-bit PCM, at any rate")
    parser.add_argument("--language", default="en", help="default: %(default)s")
    parser.add_argument("--model", default="Xenova/whisper-tiny", help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        samples = read_wav(arguments.wav)
        plan = tilefuse.compile(find_decoder(arguments.model), paged_kv=True)
        print(*transcribe(plan, samples, arguments.language), sep="\n")
    except (OSError, EOFError, ValueError, wave.Error, tilefuse.Error) as error:
        parser.exit(1, f"cannot transcribe {arguments.wav}: {error}\n")


if __name__ == "__main__":
    main()
