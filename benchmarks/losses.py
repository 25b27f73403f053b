"""Each loss's forward and backward time against torchdistill's, and `rkd_angle` at large batches."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from common import DEVICE, ON_GPU, hardware, print_header, print_row, timed
from torchdistill.losses import mid_level as rival

from kdforge import Outputs, Targets, build_loss

SAMPLES = 50_000


def milliseconds(*losses: Callable[[], torch.Tensor], seconds: float = 0.6) -> list[float]:
    """Medians. The losses take turns, so that noise hits all alike."""
    times, started = [[] for _ in losses], time.perf_counter()
    while len(times[0]) < 3 or time.perf_counter() - started < seconds:
        for loss, own in zip(losses, times, strict=True):
            for _ in range(2 if not own or own[-1] < 0.05 else 1):  # the second finds its caches warm
                before = time.perf_counter()
                loss().backward()
                if ON_GPU:
                    torch.cuda.synchronize()
                elapsed = time.perf_counter() - before
            own.append(elapsed)
    return [1000 * statistics.median(own) for own in times]


def parts(batch: int, width: int, trains: bool) -> dict[str, torch.Tensor]:
    shapes = {"logits": (100,), "embedding": (width,), "stage3": (256, 14, 14), "stage4": (512, 7, 7)}
    tensors = {
        name: torch.randn(batch, *shape, device=DEVICE)
        for name, shape in shapes.items()
        if batch <= 64 or name == "embedding"
    }
    laid_out = {name: t.to(memory_format=torch.channels_last) if t.ndim == 4 else t for name, t in tensors.items()}
    return {name: tensor.requires_grad_(trains) for name, tensor in laid_out.items()}


def outputs(side: dict[str, torch.Tensor]) -> Outputs:
    return Outputs(logits=side.get("logits"), embedding=side["embedding"], features=side)


def each_loss() -> None:
    sides = parts(64, 512, trains=True), parts(64, 512, trains=False)
    student, teacher = map(outputs, sides)
    labels = torch.randint(100, (64,), device=DEVICE)
    targets = Targets(labels=labels, indices=torch.arange(64, device=DEVICE))
    hooked = [{name: {"output": tensor} for name, tensor in side.items()} for side in sides]
    logits, embedding = ("logits", "output") * 2, ("embedding", "output") * 2

    def at(name: str) -> dict[str, str]:
        return {"path": name, "io": "output"}

    def theirs(loss: torch.nn.Module) -> Callable[[], torch.Tensor]:
        return lambda: loss(*hooked, labels)

    relations = rival.RKDLoss("embedding", "embedding", 1, 1, "mean")
    flows = {
        f"{role}_{place}": at(name)
        for role in ("student", "teacher")
        for place, name in (("first", "stage3"), ("second", "stage4"))
    }
    contrast = rival.CRDLoss("v", "extras", "v", 128, SAMPLES, 16384, SAMPLES).to(DEVICE)
    projections = [torch.nn.Linear(512, 128, device=DEVICE) for _ in sides]
    extras = {"pos_idx": targets.indices, "contrast_idx": torch.randint(SAMPLES, (64, 16385), device=DEVICE)}

    def their_crd() -> torch.Tensor:
        ours, other = (
            {"v": {"output": F.normalize(p(side["embedding"]))}} for p, side in zip(projections, sides, strict=True)
        )
        return contrast(ours | {"extras": {"input": extras}}, other)

    pyramid = rival.HierarchicalContextLoss("stage3", "output", "stage3", "output")
    review = build_loss("review", student, teacher)
    cases = {
        "hkd": ({}, theirs(rival.KDLoss(*logits, 4, alpha=0))),
        "hkd, standardised": ({"standardize": True}, theirs(rival.LogitStdKDLoss(*logits, 2, alpha=0))),
        "rkd_distance": ({}, lambda: relations.compute_rkd_distance_loss(teacher.embedding, student.embedding)),
        "rkd_angle": ({}, lambda: relations.compute_rkd_angle_loss(teacher.embedding, student.embedding)),
        "dist": ({}, theirs(rival.DISTLoss(*logits, tau=4))),
        "pkt": ({}, theirs(rival.PKTLoss(*embedding))),
        "similarity": ({}, theirs(rival.SPKDLoss("stage4", "stage4", "batchmean"))),
        "attention": ({}, theirs(rival.ATLoss({"a": {"student": at("stage3"), "teacher": at("stage3")}}))),
        "fsp": ({"features": ["stage3", "stage4"]}, theirs(rival.FSPLoss({"a": flows}))),
        "crd": ({"samples": SAMPLES}, their_crd),
        "review, its comparison": (
            None,
            lambda: pyramid({"stage3": {"output": (sides[0]["stage3"], None)}}, hooked[1]),
        ),
    }
    print_header("Loss, batch 64", "kdforge, ms", "torchdistill, ms", "Speed")
    for title, (options, other) in cases.items():
        if options is None:
            times = milliseconds(lambda: review.compare(sides[0]["stage3"], sides[1]["stage3"], 0), other)
        else:
            loss = build_loss(title.partition(",")[0], student, teacher, **options)
            loss = loss.to(DEVICE) if isinstance(loss, torch.nn.Module) else loss
            times = milliseconds(lambda loss=loss: loss(student, teacher, targets), other)
        print_row(title, f"{times[0]:.3f}", f"{times[1]:.3f}", f"{times[1] / times[0]:.2f}x")


def angle(batch: int, form: str) -> tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]:
    student, teacher = outputs(parts(batch, 768, trains=True)), outputs(parts(batch, 768, trains=False))
    loss, other = build_loss("rkd_angle", student, teacher, form=form), rival.RKDLoss("", "", 1, 1, "mean")
    return lambda: loss(student, teacher, Targets()), lambda: other.compute_rkd_angle_loss(
        teacher.embedding, student.embedding
    )


def angles() -> None:
    print_header("rkd_angle, width 768", "Huber, ms", "Softmax, ms", "torchdistill, ms", "Speed (target 20x)")
    for batch in (64, 128, 256, 512):
        (huber, other), (softmax, _) = angle(batch, "huber"), angle(batch, "softmax")
        times = milliseconds(huber, softmax, other)
        print_row(
            f"batch {batch}", *(f"{ms:.1f}" for ms in times), f"{times[2] / times[0]:.0f}x, {times[2] / times[1]:.0f}x"
        )
    floor = timed(sys.executable, __file__, 4, "huber")
    for form in ("huber", "softmax"):
        large = timed(sys.executable, __file__, 2048, form)
        extra = (large.peak_bytes - floor.peak_bytes) / 1e6
        took = large.seconds - floor.seconds
        print(f"Batch 2,048, {form}: {extra:.0f} MB more than batch 4 (target 1,000), in {took:.0f} s")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        angle(int(sys.argv[1]), sys.argv[2])[0]().backward()
    else:
        print(hardware())
        each_loss()
        angles()
