"""What a set of figures was measured on."""

from __future__ import annotations

import re
from importlib.metadata import version
from pathlib import Path

from bench.contenders import capture


def describe_setting(threads: str, has_llama: bool) -> str:
    facts = dict(
        re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    )
    cpu = facts.get("model name", "an unnamed CPU")
    if "cpu family" in facts:
        cpu += f", family {facts['cpu family']}, model {facts['model']}"
    release, _, instruction_set, *_ = capture("tilefuse", "--version").splitlines()
    llama = f", llama-cpp-python {version('llama-cpp-python')}" if has_llama else ""
    return (
        f"{cpu} ({instruction_set.split()[-1]}), {threads}: "
        f"{release}, ONNX Runtime {version('onnxruntime')}, OpenVINO {version('openvino')}{llama}"
    )
