"""Time this project and its baselines one after the other, and print the ratios and the peak memory."""

import argparse
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from eventlens import console, files

HALF, FULL = "bfloat16", "float32"
ROWS = [  # the work; our side and precision; the baseline's; the ratio aimed for
    ("rams-predict", "ours", HALF, "plain", FULL, 6),
    ("rams-predict", "ours", HALF, "plain", HALF, 2),
    ("rams-predict", "ours", FULL, "plain", FULL, 1),
    ("rams-predict", "whole", HALF, "plain", HALF, 2.6),  # "whole" passages, as the baseline reads
    ("rams-predict", "whole", FULL, "plain", FULL, 1.9),
    ("rams-train", "ours", HALF, "plain", FULL, 5),
    ("rams-train", "ours", HALF, "plain", HALF, 2),
    ("rams-train", "ours", FULL, "plain", FULL, 1),
    ("rams-train", "whole", HALF, "plain", HALF, 2.6),
    ("rams-train", "whole", FULL, "plain", FULL, 1.7),
    ("wikievents-predict", "ours", HALF, "plain", FULL, 12),
    ("probe", "replay", HALF, "study", HALF, 15),
    ("probe", "generate", HALF, "study", HALF, 8),
    ("probe", "generate", HALF, "lookup", HALF, 3),
    ("probe", "replay", FULL, "lookup", FULL, 1),
    ("probe", "replay", FULL, "study", FULL, 15),
    ("probe", "generate", FULL, "lookup", FULL, 3),
    ("long-probe", "replay", HALF, "lookup", HALF, 10),  # of memory, not time
    *(
        (work, "ours", dtype, "transformers", dtype, 1)
        for work in ("bert-forward", "llama-forward", "llama-generate")
        for dtype in (FULL, HALF)
    ),
]


@cache
def measure(*job: str) -> dict[str, float]:
    done = subprocess.run([sys.executable, "-m", "benchmarks.jobs", *job], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    name = " ".join([*job[:3], Path(job[4]).stem] if job[0] == "probe" else job[:3])
    console.note(f"{name}: {result['units']} events or tokens in {result['seconds']:.2f} s")
    return result


def main() -> None:
    works = list(dict.fromkeys(row[0] for row in ROWS))
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=works, default=works, metavar="WORK", help=" ".join(works)
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=[FULL, HALF], help="only the rows with both sides in it")
    parser.add_argument(
        "--events", type=int, choices=range(16, 801, 16), default=0, metavar="N", help="for SCPRG"
    )
    study = Path(os.environ.get("EVENTLENS_DATA", "."), "attention_study/stories")
    stories = sorted(study.glob("*.txt")) or [files.SAMPLES / "stories/story.txt"]
    parser.add_argument("--story", nargs="+", default=stories, help="for the probe, whose rows are medians")
    args = parser.parse_args()
    table = [
        ["Work", "ours", "baseline", "ours, s", "baseline, s", "ratio", "aim", "ours, MB", "baseline, MB"]
    ]
    for work, side, dtype, other, other_dtype, aim in (row for row in ROWS if row[0] in args.only):
        if args.dtype and {dtype, other_dtype} != {args.dtype}:
            continue
        compared, memory = ("growth", "growth") if work == "long-probe" else ("seconds", "peak")
        pairs = [
            [
                measure(work, *how, args.device, str(story), str(args.events))
                for how in [(side, dtype), (other, other_dtype)]
            ]
            for story in args.story[: None if work == "probe" else 1]
        ]
        ours, theirs = sorted(pairs, key=lambda pair: pair[1][compared] / pair[0][compared])[len(pairs) // 2]
        cells = [
            work + ", memory past the weights" * (memory == "growth"),
            f"{side} {dtype}",
            f"{other} {other_dtype}",
        ]
        cells += [f"{x:.2f}" for x in (ours["seconds"], theirs["seconds"], theirs[compared] / ours[compared])]
        table.append([*cells, str(aim), f"{ours[memory]:.0f}", f"{theirs[memory]:.0f}"])
    print(console.table(table))


if __name__ == "__main__":
    main()
