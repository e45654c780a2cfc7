"""Reads an ONNX file into the graph."""
