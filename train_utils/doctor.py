"""The entry point of `python -m train_utils.doctor`. The command itself is in `commands/`."""

from .commands.doctor.main import main
from .console import clear_errors

if __name__ == "__main__":
    with clear_errors():
        raise SystemExit(main())
