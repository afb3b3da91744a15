"""Does mixed precision change the result? Train one job in fp32, fp16 and bf16, on the same samples and noise.

    python -m benchmarks.precision [SCRIPT] [its flags]

With no arguments, the job is the LoRA demo.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from .step import ROOT

PRECISIONS = {"fp32": "no", "fp16": "fp16", "bf16": "bf16"}
SIDE, MARGIN = 160, 56


def side_by_side(rows: dict[str, list[Path]]) -> Image.Image:
    sheet = Image.new("RGB", (MARGIN + max(map(len, rows.values())) * (SIDE + 4), len(rows) * (SIDE + 4)), (200,) * 3)
    for y, (name, paths) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((8, y * (SIDE + 4) + SIDE // 2), name, "black", ImageFont.load_default(18), "lm")
        for x, path in enumerate(paths):
            sheet.paste(ImageOps.contain(Image.open(path), (SIDE, SIDE)), (MARGIN + x * (SIDE + 4), y * (SIDE + 4) + 2))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output_dir", type=Path, default=Path("demo-output/precision"))
    args, flags = parser.parse_known_args()
    script = flags.pop(0) if flags and not flags[0].startswith("-") else str(ROOT / "train_sdxl_lora.py")
    lines = ["| | s/step | x fp32 | memory, GiB | held-out loss | against fp32 | skipped steps |", "|---" * 7 + "|"]
    images, first = {}, None
    for name, value in PRECISIONS.items():
        folder = args.output_dir / name
        command = [sys.executable, script, "--validation_split", "0.2", "--checkpointing_steps", "0", *flags]
        if subprocess.run([*command, "--mixed_precision", value, "--output_dir", str(folder)]).returncode:
            lines.append(f"| {name} | did not run; see its error above |")
            continue
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        seconds, loss = statistics.median(row["seconds"] for row in rows), rows[-1]["held_out_loss"]
        first = (seconds, loss) if name == "fp32" else first
        speed, change = (f"{first[0] / seconds:.2f}", f"{loss / first[1] - 1:+.2%}") if first else ("", "")
        memory, skipped = max(row["memory_gib"] for row in rows), sum("skipped" in row for row in rows)
        lines.append(f"| {name} | {seconds:.3f} | {speed} | {memory:.2f} | {loss:.5f} | {change} | {skipped} |")
        images[name] = sorted((folder / "validation").glob(f"step-{rows[-1]['step']:06d}-*.png"))
    print("\n" + "\n".join(lines))
    if any(images.values()):
        side_by_side(images).save(args.output_dir / "side_by_side.png")
        print(f"\nThe images are in {args.output_dir / 'side_by_side.png'}")
    if not images:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
