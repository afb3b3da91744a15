"""The sample command: images from trained weights, to look at and to compare."""
