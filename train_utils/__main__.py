"""`python -m train_utils` lists the commands. It imports none of them, so it answers at once."""

import sys

COMMANDS = {
    "train_sdxl_lora": "Train a LoRA, DoRA, LoHa or LoKr",
    "train_sdxl_dreambooth": "Teach a subject from a few photos, with prior preservation",
    "train_sdxl": "Fine-tune the whole UNet",
    "train_sdxl_controlnet": "Train a ControlNet",
    "train_sdxl_t2i_adapter": "Train a T2I-Adapter",
    "train_sdxl_instruct_pix2pix": "Train a model that edits images by instruction",
    "train_utils.make_dataset": "Turn a folder of photos into a dataset, with captions and masks",
    "train_utils.sample": "Make images from a run or a file, and compare snapshots",
    "train_utils.lora_tool": "Inspect, convert, resize, combine, merge or extract an adapter",
    "train_utils.from_kohya": "Translate a kohya recipe, preset or LoRA header into a config",
    "train_utils.doctor": "Check and time this machine, recommend flags, and write a report to paste",
    "train_utils.cache": "Show or prune the cache of encoded images and captions",
    "train_utils.testing": "Smoke-test a training script, such as your own copy",
}

if __name__ == "__main__":
    width = max(map(len, COMMANDS))
    for name, purpose in COMMANDS.items():
        print(f"python -m {name:{width}}  {purpose}")
    print("\nAdd --help to any of them for its options.")
    if sys.argv[1:] not in ([], ["-h"], ["--help"]):
        sys.exit("error: this only lists the commands; start one as it is written above, with a dot in its name")
