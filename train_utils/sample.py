"""The entry point of `python -m train_utils.sample`. The command itself is in `commands/`."""

from .commands.sample.main import main
from .console import clear_errors

if __name__ == "__main__":
    with clear_errors():
        main()
