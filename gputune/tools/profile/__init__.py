"""`gputune profile`: a model step by step, timed and compared with ONNX Runtime."""
