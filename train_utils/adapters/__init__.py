"""LoRA, DoRA, LoHa and LoKr as files hold them: their maths, their names, and reading and writing them."""
