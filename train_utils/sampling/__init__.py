"""From prompts to images, for validation, class images and the `sample` command."""
