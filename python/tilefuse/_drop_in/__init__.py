"""The names of ONNX Runtime's package, so that its programs run with `import tilefuse as ort`."""
