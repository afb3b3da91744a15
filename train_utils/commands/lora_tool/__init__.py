"""`python -m train_utils.lora_tool`: a module for each of its commands, and what they share."""
