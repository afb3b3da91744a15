"""The parameters that Civitai's trainer shows for a run."""

from ..recipe import LORA_SCRIPT, Recipe, Table
from ..settings import Report, Settings

RENAMED = {
    "unetLR": "unet_lr",
    "textEncoderLR": "text_encoder_lr",
    "clipSkip": "clip_skip",
    "keepTokens": "keep_tokens",
    "networkDim": "network_dim",
    "networkAlpha": "network_alpha",
    "numRepeats": "num_repeats",
    "resolution": "resolution",
    "lrScheduler": "lr_scheduler",
    "lrSchedulerNumCycles": "lr_scheduler_num_cycles",
    "minSnrGamma": "min_snr_gamma",
    "noiseOffset": "noise_offset",
    "enableBucket": "enable_bucket",
    "optimizerType": "optimizer_type",
    "optimizerArgs": "optimizer_args",
    "maxTrainEpochs": "max_train_epochs",
    "shuffleCaption": "shuffle_caption",
    "trainBatchSize": "train_batch_size",
    "flipAugmentation": "flip_aug",
}
OPTIMIZER_ARGS = {  # The site's form sets these with the optimizer, and often leaves them out of what it shows.
    "adamw8bit": "weight_decay=0.1",
    "adafactor": "scale_parameter=False relative_step=False warmup_init=False",
    "prodigy": "weight_decay=0.5 decouple=True betas=0.9,0.99 use_bias_correction=False",
}
ASSUMED = {"caption_extension": ".txt", "mixed_precision": "fp16", "max_bucket_reso": 2048}


def read_civitai(table: Table, report: Report) -> Recipe:
    stored = Settings(table, report)
    if stored.text("engine") not in (None, "kohya"):
        stored.refuse("engine", "only the runs of Civitai's kohya engine are translated")
    if stored.text("loraType") not in (None, "lora"):
        stored.refuse("loraType", "only Civitai's plain LoRAs are translated")
    stored.ignore(["targetSteps"], "it follows from the images, the repeats and the epochs")

    values = {name: stored.take(key) for key, name in RENAMED.items() if stored.is_given(key)}
    if "optimizer_args" in values:  # The site shows them with commas between them.
        values["optimizer_args"] = str(values["optimizer_args"]).replace(", ", " ")
    assumed = dict(ASSUMED)
    arguments = OPTIMIZER_ARGS.get(str(values.get("optimizer_type")).lower())
    if arguments and "optimizer_args" not in values:
        assumed["optimizer_args"] = arguments
    flags = " ".join(f"--{name} {value}" for name, value in assumed.items())
    report.note(
        "Civitai's parameters name neither the kind of model nor any warm-up. They are read as for SDXL, with "
        f"{flags}. Add any of kohya's flags after the file's name."
    )
    return Recipe(assumed | values, LORA_SCRIPT)
