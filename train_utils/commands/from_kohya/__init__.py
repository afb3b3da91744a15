"""Translating a recipe for kohya's sd-scripts into a config of ours: `python -m train_utils.from_kohya`.

`forms` reads a recipe, in whichever form it was shared, into kohya's settings. `translation` gives those their meaning,
with a module for each subject. `settings` keeps the account, so that no setting goes unmentioned.
"""
