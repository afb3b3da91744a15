"""The make_dataset command: from a folder of photos to images, captions and masks that a trainer reads."""
