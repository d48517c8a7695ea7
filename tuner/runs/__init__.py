"""The run folder: checkpoints, metrics and progress."""
