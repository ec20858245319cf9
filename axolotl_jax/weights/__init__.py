"""Model weights: reading and writing model directories, and converting upstream PyTorch checkpoints."""
