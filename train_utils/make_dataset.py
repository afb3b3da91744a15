"""The entry point of `python -m train_utils.make_dataset`. The command itself is in `commands/`."""

from .commands.make_dataset.main import main
from .console import clear_errors

if __name__ == "__main__":
    with clear_errors():
        main()
