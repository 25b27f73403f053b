"""Kills a real run with SIGKILL at 20 random moments, and compares where it ends with an unbroken run."""

import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import KDFORGE, hardware, timed, write_images, write_recipe

SETTINGS = [
    "teacher.size=96",
    "train.checkpoint_seconds=0.3",
    "train.batch_size=32",
    "loss.feature.weight=8",
    "train.ema=0.9",
]


def changed_at(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def main(root: Path) -> None:
    recipe = write_recipe(root / "recipe.toml", write_images(root / "data", 320, 64), 32, epochs=14, views=7)
    command = [*KDFORGE, "run", recipe, *(f"--set={setting}" for setting in SETTINGS), "--resume", "--out"]
    timed(*command, root / "whole", cache=root / "whole-cache")
    draw, out, moments = random.Random(0), root / "killed", Counter()
    for _ in range(20):
        before, environment = changed_at(out / "run.json"), os.environ | {"KDFORGE_CACHE": str(root / "cache")}
        child = subprocess.Popen([*command, out], env=environment, stderr=subprocess.DEVNULL)
        while changed_at(out / "run.json") == before and child.poll() is None:  # start-up writes nothing
            time.sleep(0.01)
        time.sleep(draw.uniform(0, 2.5))
        child.kill()
        assert child.wait() == -9, "the run ended before it was killed"
        files = {file.name for file in out.glob("checkpoints/*")}
        moments[
            "a checkpoint"
            if files - {"last.safetensors"}
            else "training"
            if files
            else "the teacher's pass or the first steps"
        ] += 1
    timed(*command, out, cache=root / "cache")
    print(f"{hardware()}; killed during: {dict(moments)}")
    for name in ("student/model.safetensors", "metrics.jsonl"):
        same = (out / name).read_bytes() == (root / "whole" / name).read_bytes()
        print(f"{name}: {'identical' if same else 'DIFFERENT'}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
