"""Measures tilefuse beside ONNX Runtime. docs/performance.md gives the method."""
