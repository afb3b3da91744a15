"""The entry point of `python -m train_utils.from_kohya`. The command itself is in `commands/`."""

from .commands.from_kohya.main import main
from .console import clear_errors

if __name__ == "__main__":
    with clear_errors():
        main()
