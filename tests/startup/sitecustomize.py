"""Python runs this in each process that a test starts. It shortens the time to import a script."""

import atexit
import gc
import sys

gc.set_threshold(100_000)  # Imports make millions of objects and almost no garbage.
atexit.register(gc.freeze)
sys.modules["bitsandbytes"] = None  # As in a plain install. The tests' own process has it.
