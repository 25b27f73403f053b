"""Training steps on a CPU with kdforge's own convolutions, against torch's. A swap should gain a fifth to be kept."""

import statistics
from contextlib import nullcontext

import timm
import torch
from common import hardware, print_header, print_row
from overhead import bare_loop, in_memory

from kdforge.runtime.devices import keep_freed_memory

STUDENTS = [("resnet18", 64), ("resnet18", 160), ("mobilenetv4_conv_small", 160)]
TURNS, IMAGES = 4, 128


def main() -> None:
    keep_freed_memory()
    print(f"{hardware()}; timm {timm.__version__}; {torch.backends.cpu.get_cpu_capability()}; images a second")
    print_header("Student", "Swapped", "Plain", "Gain (target 1.2x)")
    for student, size in STUDENTS:
        loops, batches = [bare_loop(student), bare_loop(student, nullcontext)], in_memory(size, IMAGES)
        turns = [[train(batches) for train in loops] for _ in range(TURNS)]
        swapped, plain = map(statistics.median, zip(*turns[1:], strict=True))
        print_row(f"{student}, {size} px", f"{swapped:.1f}", f"{plain:.1f}", f"{swapped / plain:.2f}x")


if __name__ == "__main__":
    main()
