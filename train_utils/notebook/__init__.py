"""What the cells of notebooks/train_lora.ipynb call.

The kernel has imported some packages before pip upgraded them, and would keep a stopped run's memory. So this imports
only Python's own modules and IPython, and all the work is done by the usual commands, each in a new process.
"""
