"""Training views at 224 px on a CPU, against a tuned torchvision loader on the same cores.

Argument: class folders of photographs. Made-up 12-megapixel files follow. kdforge's rate is over 20 passes from an
empty cache, with checking the files and decoding them into the store. torchvision's is its steady rate.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import hardware, print_header, print_row, tuned_images, tuned_loading, write_photographs

from kdforge import Console, DataContext, cache_folder
from kdforge.data.order import in_chunks
from kdforge.runtime.devices import keep_freed_memory
from kdforge_plugins.vision.datasets.folder import Folder
from kdforge_plugins.vision.images.input_spec import ImageSpec

PASSES, SPEC = 20, ImageSpec(size=(224, 224))


def measure(title: str, data: Path) -> None:
    console, started = Console(quiet=True), time.perf_counter()
    split = Folder(DataContext(console), path=data / "train", holdout=0.02).train
    split.prepare(np.arange(len(split)), SPEC, cache_folder() / "kdforge-decoded", console, writes=True)
    batches, prepared = in_chunks(np.random.default_rng(0).permutation(len(split)), 64), time.perf_counter()

    def host_ms(load, passes: int) -> float:
        before = time.process_time()
        for view in range(passes):
            for rows in batches:
                load(rows, view, [SPEC])
        return 1000 * (time.process_time() - before) / passes / len(split)

    whole = host_ms(split.inputs, PASSES)
    ours = PASSES * len(split) / (time.perf_counter() - started)
    host_ms(split.for_device, 1)  # which learns the filters' weights
    loader = torch.utils.data.DataLoader(tuned_images(data / "train"), shuffle=True, **tuned_loading(16))
    rates = []
    for _ in range(2):
        before = time.perf_counter()
        rates.append(sum(len(labels) for _, labels in loader) / (time.perf_counter() - before))
    cells = f"{prepared - started:.1f} s", f"{whole:.2f} ms", f"{host_ms(split.for_device, 2):.2f} ms"
    print_row(title, *cells, f"{ours:,.0f}", f"{max(rates):,.0f}", f"{ours / max(rates):.1f}x")


if __name__ == "__main__":
    keep_freed_memory()
    print(f"{hardware()}; times are of one core, and rates in views a second")
    print_header("Files", "Once", "A view (target 0.3)", "For a GPU", "kdforge", "torchvision", "Ratio (target 3)")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KDFORGE_CACHE"] = f"{scratch}/cache"
        measure(Path(sys.argv[1]).name, Path(sys.argv[1]))
        measure("12 megapixels", write_photographs(Path(scratch, "large"), 64, 0, (4000, 3000)))
