"""Translating a recipe for kohya's sd-scripts into a config of ours: `python -m train_utils.from_kohya`."""
