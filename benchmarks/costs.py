"""What one LoRA step costs at SDXL's size, 1024 px and bf16, for ours and a plain peft loop. It needs no GPU.

The times are limits from the cards' published rates, without the time to launch operators. No card reaches them.
"""

import argparse
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .memory import RECIPE, Case, on_standin, trace
from .tally import CARDS

ROWS = [
    "--rank 16",
    RECIPE,
    f"{RECIPE} --gradient_checkpointing",
    f"{RECIPE} --lora_dropout 0.1",
    f"{RECIPE} --network_dropout 0.1",
    f"{RECIPE} --use_dora --gradient_checkpointing",
    f"{RECIPE} --use_8bit_adam",
    f"{RECIPE} --optimizer prodigy --learning_rate 1",
]


def measure(flags: str, loop: str) -> dict[str, Any]:
    if loop == "ours":
        return trace(Case("lora", f"{flags} --no_buckets"), validates=False)
    return on_standin("benchmarks.plain_recipe", shlex.split(flags))


def cells(figures: dict[str, Any]) -> list[str]:
    if "failed" in figures:
        return [figures["failed"]]
    costs = figures["costs"]
    return [
        f"{sum(costs['operators'].values()):,}",
        f"{costs['flops'] / 1e12:.1f}",
        f"{sum(costs['moved'].values()) / 1e9:,.0f}",
        f"{costs['waits']:,}",
        f"{figures['step'] / 2**30:.1f}",
        *(f"{1000 * seconds:,.0f}" for seconds in costs["seconds"].values()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Trace only the rows that match this pattern.")
    parser.add_argument("--jobs", type=int, default=2, help="Rows traced at once.")
    parser.add_argument("--json", type=Path, help="Write every figure here, with operators and bytes by name.")
    args = parser.parse_args()
    # peft has none of kohya's dropouts.
    pairs = [(flags, loop) for flags in ROWS for loop in ("ours", "plain") if loop == "ours" or "network" not in flags]
    rows = {f"{flags.replace(RECIPE, 'RECIPE')} | {loop}": (flags, loop) for flags, loop in pairs}
    rows, results = {name: row for name, row in rows.items() if re.search(args.only, name)}, {}
    columns = [
        "Run",
        "Loop",
        "Operators",
        "TFLOP",
        "GB moved",
        "Waits",
        "Peak, GiB",
        *(f"{card}, ms" for card in CARDS),
    ]
    print(f"RECIPE is {RECIPE}.\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with ThreadPoolExecutor(args.jobs) as pool:
        for name, figures in zip(rows, pool.map(lambda row: measure(*row), rows.values()), strict=True):
            print(f"| {name} | {' | '.join(cells(figures))} |", flush=True)
            results[name] = figures
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    raise SystemExit(any("failed" in figures for figures in results.values()))


if __name__ == "__main__":
    main()
