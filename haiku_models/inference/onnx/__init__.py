"""A model as one ONNX file. These modules need the `onnx` extra."""
