"""Language models as transformers saves them: a config.json and safetensors, in a folder or on the hub."""

from tilefuse.checkpoints._builder import to_onnx
from tilefuse.checkpoints._checkpoint import Checkpoint

__all__ = ["Checkpoint", "to_onnx"]
