"""Times llama.cpp's tensor library on a chain of dense layers, in a process of its own."""

from __future__ import annotations

import ctypes
import logging
import time
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.workers.timing import Array, Loaded, main
from bench.workloads.int4 import BLOCK, ggml_blocks

ROOM_FOR_DESCRIPTIONS = 1 << 22


class ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("only_describes", c_bool))


class Ggml:
    """Calls `ggml_NAME`. Plain integers are passed and returned as addresses."""

    def __init__(self) -> None:
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        self.library = llama_cpp.llama_cpp._lib

    def __call__(self, name: str, *arguments: Any) -> int:
        function = self.library[f"ggml_{name}"]
        function.restype = c_void_p
        address: int = function(*(c_void_p(one) if isinstance(one, int) else one for one in arguments))
        return address


class Layers:
    """A graph, and the arrays that its tensors are to be filled with."""

    def __init__(self, threads: int) -> None:
        self.ggml = ggml = Ggml()
        self.backend = ggml("backend_cpu_init")
        ggml("backend_cpu_set_n_threads", self.backend, c_int(threads))
        options = ContextOptions(ROOM_FOR_DESCRIPTIONS, None, True)
        self.context, self.quantized = ggml("init", options), ggml("init", options)
        self.contents: dict[int, Array] = {}

    def tensor(self, rows: Array, kind: str = "F32") -> int:
        import gguf

        code = gguf.GGMLQuantizationType[kind]
        block, block_bytes = gguf.GGML_QUANT_SIZES[code]
        shape = c_int64(rows[0].nbytes // block_bytes * block), c_int64(len(rows))
        tensor = self.ggml(
            "new_tensor_2d", self.context if kind == "F32" else self.quantized, c_int(code), *shape
        )
        self.contents[tensor] = np.ascontiguousarray(rows)
        return tensor

    def add(self, node: onnx.NodeProto, weights: dict[str, Array], tensors: dict[str, int]) -> int:
        arrays = [weights[name] for name in node.input if name in weights]
        operands = [tensors[name] for name in node.input if name in tensors]
        if node.op_type == "DequantizeLinear":
            codes, scales = (array.view(np.uint8).T for array in arrays)
            return self.tensor(ggml_blocks(codes.reshape(len(codes), -1, BLOCK), scales), "MXFP4")
        if node.op_type == "MatMulNBits":
            pairs, scales = arrays
            codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1, BLOCK)
            weight = self.tensor(ggml_blocks(codes, scales.astype(np.float16)), "Q4_0")
            return self.ggml("mul_mat", self.context, weight, operands[0])
        if node.op_type == "MatMul":
            weight = self.tensor(arrays[0].T) if arrays else operands[1]
            return self.ggml("mul_mat", self.context, weight, operands[0])
        if node.op_type == "Add":
            return self.ggml("add_inplace", self.context, operands[0], self.tensor(arrays[0][None]))
        if node.op_type == "LeakyRelu":
            return self.ggml("leaky_relu", self.context, operands[0], c_float(0.01), c_bool(True))
        raise ValueError(f"{node.op_type} is no part of a dense layer")

    def repacking_memory(self) -> int | None:
        """Where llama.cpp puts quantized weights: copying into it rearranges them for the fastest kernels."""
        ggml = self.ggml
        address = ggml(
            "backend_reg_get_proc_address",
            ggml("backend_cpu_reg"),
            c_char_p(b"ggml_backend_dev_get_extra_bufts"),
        )
        kinds = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(
            ggml("backend_get_device", self.backend)
        )
        first: int | None = kinds[0]
        return first

    def fill(self) -> None:
        ggml = self.ggml
        plain = ggml("backend_cpu_buffer_type")
        ggml("backend_alloc_ctx_tensors_from_buft", self.quantized, self.repacking_memory() or plain)
        ggml("backend_alloc_ctx_tensors_from_buft", self.context, plain)
        for tensor, array in self.contents.items():
            ggml("backend_tensor_set", tensor, array.ctypes.data, c_size_t(0), c_size_t(array.nbytes))


def load(model: str, inputs: dict[str, Array], threads: int) -> Loaded:
    start = time.perf_counter()
    source, layers = onnx.load(model).graph, Layers(threads)
    weights = {weight.name: numpy_helper.to_array(weight) for weight in source.initializer}
    tensors = {name: layers.tensor(value) for name, value in inputs.items()}
    for node in source.node:
        tensors[node.output[0]] = layers.add(node, weights, tensors)
    ggml, (result,) = layers.ggml, source.output
    graph = ggml("new_graph", layers.context)
    ggml("build_forward_expand", graph, tensors[result.name])
    layers.fill()
    load_seconds = time.perf_counter() - start

    def run() -> None:
        ggml("backend_graph_compute", layers.backend, graph)

    run()
    kind = result.type.tensor_type
    output = np.empty(
        [axis.dim_value for axis in kind.shape.dim], helper.tensor_dtype_to_np_dtype(kind.elem_type)
    )
    ggml("backend_tensor_get", tensors[result.name], output.ctypes.data, c_size_t(0), c_size_t(output.nbytes))
    return Loaded(run, [output], load_seconds)


if __name__ == "__main__":
    main(load)
