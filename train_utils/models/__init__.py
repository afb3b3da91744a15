"""Loading SDXL and making it trainable."""
