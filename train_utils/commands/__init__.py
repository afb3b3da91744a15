"""The commands of `python -m train_utils.NAME`. No training script imports them, so a reader may skip them all."""
