"""Finding the training command in a .bat, .ps1 or .sh file. Nothing is run, and no variable of this process is read.

Each shell's module splits its text into statements. `state` follows the variables and conditions, as far as the file
itself settles them.
"""
