"""Times ONNX Runtime with tilefuse's plugin, in a process of its own."""

from __future__ import annotations

from functools import partial
from typing import Any

from bench.workers.onnxruntime_worker import load
from bench.workers.timing import main


def add_plugin(options: Any) -> None:
    import onnxruntime
    import tilefuse

    onnxruntime.register_execution_provider_library("tilefuse", tilefuse.ort_plugin_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_vendor == "tilefuse"]
    options.add_provider_for_devices(devices, {"threads": str(options.intra_op_num_threads)})


if __name__ == "__main__":
    main(partial(load, configure=add_plugin))
