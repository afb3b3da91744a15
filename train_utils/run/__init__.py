"""One training run: start-up, optimizer steps, checkpoints, validation and what it leaves behind."""
