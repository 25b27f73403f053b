"""kdforge and torchdistill side by side: CoAtNet-nano at 224 px into ResNet-18, batch 64, ce + hkd + both RKD terms.

kdforge's time is the whole command from an empty store, with start-up, the probe, an evaluation and a checkpoint
every epoch, and saving. torchdistill's is its steady rate over a few steps.
"""

import argparse
import sys
import tempfile
from functools import cache
from pathlib import Path

from common import KDFORGE, NATIVE_BF16, ON_GPU, hardware, print_header, print_row, timed, write_images, write_recipe

# name, student size, epochs, views, and the targets against tuned, stock with bf16, and stock without
WORK = [
    ("Live teacher, 5 epochs, 224 px", 224, 5, None, (1.3, 3, 1.5)),
    ("20 epochs, 4 views, 224 px", 224, 20, 4, (2, 5, 2.2)),
    ("60 epochs, 8 views, 64 px", 64, 60, 8, (6, 15, 9)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4000 if ON_GPU else 640, help="training images, up to 4,000")
    parser.add_argument("--steps", type=int, default=40 if ON_GPU else 4, help="timed steps of torchdistill")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 3], choices=[1, 2, 3])
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    print(f"{hardware()}; {arguments.images} images; rates in images a second")
    print_header("Work", "kdforge", "Its time", "Tuned", "Stock", "Against tuned (target)", "Against stock (target)")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        data = write_images(root / "data", arguments.images, val=64)

        @cache
        def rival(size: int, kind: str) -> float:
            script = Path(__file__).with_name("torchdistill_rate.py")
            return float(timed(sys.executable, script, data, size, kind, arguments.steps).output.split()[-1])

        for row in arguments.rows:
            name, size, epochs, views, targets = WORK[row - 1]
            recipe = write_recipe(root / "recipe.toml", data, size, epochs, views, not arguments.random_weights)
            timed(*KDFORGE, "fetch", recipe, cache=root / "fetched")
            tuned, stock = rival(size, "tuned"), rival(size, "stock")
            seconds = timed(*KDFORGE, "run", recipe, "--out", root / f"run{row}", cache=root / f"cache{row}").seconds
            rate = arguments.images * epochs / seconds
            ratios = f"{rate / tuned:.2f}x ({targets[0]})", f"{rate / stock:.2f}x ({targets[1 if NATIVE_BF16 else 2]})"
            print_row(name, f"{rate:.1f}", f"{seconds:.0f} s", f"{tuned:.1f}", f"{stock:.1f}", *ratios)


if __name__ == "__main__":
    main()
