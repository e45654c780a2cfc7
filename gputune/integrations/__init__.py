"""gputune inside PyTorch: the torch.compile back end, and `patch`."""
