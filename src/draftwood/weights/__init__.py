"""Finding a checkpoint's files and reading its tensors as raw bytes. Only pickled checkpoints need PyTorch."""
