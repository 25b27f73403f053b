"""Top-1 against wall time on photographs, for kdforge and a tuned torchdistill with the same models and losses.

Arguments: a folder with train/ and val/, and a folder for the results and the plot. What is there isn't run again.
Each of kdforge's points is a whole command from an empty cache.
"""

import json
import sys
import tempfile
from pathlib import Path

import tomli_w
from common import KDFORGE, hardware, print_header, print_row, timed
from matplotlib.figure import Figure
from torchdistill_accuracy import CROP_PCT, SCORED_SIDE, STUDENT, TEACHER, VIEW_SIDE

LENGTHS = [(11, 3), (16, 4)]  # epochs and views


def recipe(data: Path, epochs: int, views: int) -> dict:
    """What `init` writes for photographs, but for its length and the audition."""
    return {
        "data": {"path": str(data.absolute())},
        "augment": {"views": views, "scale": [0.2, 1.0], "cutmix": 0.5, "mix_every": 2},
        "teacher": {"use": "timm", "model": TEACHER, "size": VIEW_SIDE},
        "student": {
            "use": "timm",
            "model": STUDENT,
            "size": SCORED_SIDE,
            "train_size": VIEW_SIDE,
            "crop_pct": CROP_PCT,
        },
        "train": {"epochs": epochs, "lr": 1e-3, "eval_every": epochs},
        "loss": {
            "ce": {"label_smoothing": 0.1, "weight": 0.1},
            "hkd": {"temperature": 4, "weight": 2},
            "hint": {"features": ["stage4", "embedding"], "weight": 10},
        },
    }


def torchdistill_curve(data: Path, out: Path) -> list[tuple[float, float]]:
    if not (log := out / "torchdistill.jsonl").exists():
        script = Path(__file__).with_name("torchdistill_accuracy.py")
        log.write_text(timed(sys.executable, script, data / "train", data / "val", "--hints").output)
    rows = (json.loads(line) for line in log.read_text().splitlines() if line.startswith("{"))
    return [(row["seconds"], 100 * row["top1"][0]) for row in rows]


def kdforge_point(data: Path, out: Path, epochs: int, views: int) -> tuple[float, float]:
    run = out / f"kdforge-{epochs}-{views}"
    if not (seconds := run.with_suffix(".seconds")).exists():
        run.with_suffix(".toml").write_text(tomli_w.dumps(recipe(data, epochs, views)))
        with tempfile.TemporaryDirectory() as cache:
            seconds.write_text(str(timed(*KDFORGE, "run", run.with_suffix(".toml"), "--out", run, cache=cache).seconds))
    return float(seconds.read_text()), 100 * json.loads((run / "result.json").read_text())["scores"]["student"]


def plot(curve: list[tuple[float, float]], points: list[tuple[float, float]], path: Path) -> None:
    figure = Figure((6, 3.4), layout="constrained")
    axes, (end, final) = figure.subplots(), curve[-1]
    for rows, style, label in ((points, "o", "kdforge, whole runs"), (curve, ".-", "torchdistill, during one run")):
        axes.plot([seconds / 60 for seconds, _ in rows], [top1 for _, top1 in rows], style, label=label)
    axes.axhline(final, color="grey", linewidth=0.7)
    axes.axvline(end / 60 / 4, color="grey", linewidth=0.7, linestyle="--", label="a quarter of its time")
    axes.set(xlabel="Minutes", ylabel="Top-1", xlim=0, ylim=final - 20)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main(data: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    curve = torchdistill_curve(data, out)
    print(hardware())
    print_header("Run", "Seconds", "Share of torchdistill's", "Top-1")
    print_row("torchdistill", f"{curve[-1][0]:.0f}", "", f"{curve[-1][1]:.1f}")
    points = []
    for epochs, views in LENGTHS:
        points.append(point := kdforge_point(data, out, epochs, views))
        print_row(
            f"{epochs} epochs, {views} views", f"{point[0]:.0f}", f"{point[0] / curve[-1][0]:.0%}", f"{point[1]:.1f}"
        )
        plot(curve, points, out / "time_to_accuracy.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
