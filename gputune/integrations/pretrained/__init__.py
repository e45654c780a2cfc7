"""`lib.load_pretrained`: Hugging Face checkpoints, plain or quantized by GPTQ or AWQ."""
