"""Making models fast, and their frozen weights small. Nothing here changes what a script may do to a model."""
