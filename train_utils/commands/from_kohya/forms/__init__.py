"""The forms in which recipes are shared. Each has a reader that gives a `Recipe`, and knows nothing of our options."""
