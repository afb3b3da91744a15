"""The entry point of `python -m train_utils.lora_tool`. The command itself is in `commands/`."""

from .commands.lora_tool.main import main
from .console import clear_errors

if __name__ == "__main__":
    with clear_errors():
        main()
