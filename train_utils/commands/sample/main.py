"""Make images with a run's result, a snapshot, a whole checkpoint, or anyone's LoRA files, or compare several runs.

python -m train_utils.sample RUN_OR_FILE [RUN_OR_FILE ...] [options]

python -m train_utils.sample my-lora --prompt "a sks dog on the moon" --output_dir samples
python -m train_utils.sample my-lora --snapshots all --strength 0.6 1.0
python -m train_utils.sample rank-8 rank-32 --snapshots best
python -m train_utils.sample loras --base model.safetensors --prompt prompts.txt --score --train_data_dir photos
"""

import sys
from collections.abc import Sequence

from ...options import parse_options
from .options import SampleOptions
from .sampling import Sampling
from .sources import find_sources


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and not words[0].startswith("-"):
        words.insert(0, "--weights")
    flags = parse_options(SampleOptions, words, description=__doc__)
    sources = find_sources(flags.weights, flags.snapshots, will_score=flags.score)
    Sampling(flags, sources).run()
