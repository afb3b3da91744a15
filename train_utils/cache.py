"""The entry point of `python -m train_utils.cache`. The command itself is in `commands/`."""

from .commands.cache import main
from .console import clear_errors

if __name__ == "__main__":
    with clear_errors():
        main()
