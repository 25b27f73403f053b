"""The command line. Each command's code is imported only when it runs, so help needs no torch."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from kdforge.runtime.errors import DISK_FULL, RunError, UserError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kdforge", description="Distil a big model into a small one.")
    parser.add_argument("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(function=f"kdforge.{function}")
        return subparser

    def changes(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument("--data", metavar="PATH", help="use this data in place of the recipe's")
        subparser.add_argument(
            "--set", metavar="KEY=VALUE", action="append", default=[], help="change one key, such as train.epochs=3"
        )

    def recipe(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument("recipe", metavar="RECIPE", help="a TOML file, or the name of a shipped recipe")
        changes(subparser)

    def processes(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument("--processes", metavar="N", type=int, default=1, help="train in N processes, one a GPU")

    def folder(subparser: argparse.ArgumentParser, also: str = "") -> None:
        subparser.add_argument("folder", metavar="RUN", help=f"a run's folder{also}")
        subparser.add_argument("--trust-code", action="store_true", help="run its Python, even if it is someone else's")

    def as_json(subparser: argparse.ArgumentParser) -> None:
        subparser.add_argument("--json", dest="as_json", action="store_true", help="print JSON, and nothing else")

    run = command("run", "workflows.run:run", "train, evaluate and save a student")
    run.add_argument("recipe", metavar="RECIPE", nargs="?", help="a TOML file, or the name of a shipped recipe")
    changes(run)
    run.add_argument("--from", dest="start_from", metavar="RUN", help="start from this run's student, and its recipe")
    run.add_argument("--trust-code", action="store_true", help="run that run's Python, even if it is someone else's")
    run.add_argument("--out", metavar="DIR", help="the run's folder (default: a new one under runs/)")
    processes(run)
    run.add_argument("--resume", action="store_true", help="continue --out if it holds a run")

    resume = command(
        "resume", "workflows.resume:resume", "continue a run, a comparison or a search from its last checkpoint"
    )
    folder(resume)
    changes(resume)
    processes(resume)

    compare = command("compare", "cli.compare:main", "find out whether distillation helps, against a baseline")
    compare.add_argument("recipes", metavar="RECIPE", nargs="+", help="TOML files, or names of shipped recipes")
    compare.add_argument("--seeds", metavar="N", type=int, default=3, help="runs of each recipe (default: 3)")
    compare.add_argument(
        "--vary", metavar="KEY=A,B", action="append", default=[], help="a row for each value; several make a grid"
    )
    compare.add_argument("--against", metavar="RECIPE", help="take the gain from this recipe, not the labels alone")
    compare.add_argument("--tune", action="store_true", help="search every side's learning rate, on training samples")
    changes(compare)
    compare.add_argument("--out", metavar="DIR", help="the comparison's folder, which the same command continues")
    processes(compare)

    recipe(command("check", "cli.check:main", "build everything, try one step, and estimate time and disk"))

    recipe(command("fetch", "workflows.fetch:fetch", "download a recipe's weights and data, to run it offline"))

    init = command("init", "cli.init:main", "try models on your data and this machine, and write a recipe")
    init.add_argument("data", metavar="DATA", help="a folder or a file")
    init.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="a key of [data] that it needs")
    init.add_argument("--task", metavar="TASK", help="such as `embedding` (default: as the data suggests)")
    init.add_argument("--classes", metavar="NAMES", help='for data with few labels or none: "cat, dog", or a file')
    for role in ("teacher", "student"):
        init.add_argument(f"--{role}", metavar="MODEL", help="take this one: a model's name, or an earlier run")

    search = command("search", "workflows.search:search", "find and train the best small model within a budget")
    search.add_argument("data", metavar="DATA", nargs="?", help="a folder or a file, unless --set names a data set")
    search.add_argument("--task", metavar="TASK", help="such as `embedding` (default: as the data suggests)")
    search.add_argument(
        "--latency", metavar="MS", type=float, help="most that one sample may take, in onnxruntime here"
    )
    search.add_argument("--size", metavar="MB", type=float, help="most that the exported file may take")
    search.add_argument("--threads", metavar="N", type=int, help="that the latency is for (default: all cores)")
    search.add_argument("--int8", action="store_true", help="allow a quantised file")
    search.add_argument(
        "--minutes", metavar="N", type=float, default=argparse.SUPPRESS, help="for all of it (default: 30)"
    )
    for role in ("teacher", "student"):
        search.add_argument(
            f"--{role}", metavar="MODEL", action="append", default=[], help="try only this one, or with +MODEL this too"
        )
    search.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="a key for every recipe")
    search.add_argument("--out", metavar="DIR", help="the search's folder, which the same command continues")

    suggest = command("suggest", "workflows.suggest:suggest_labels", "list the samples most worth labelling next")
    folder(suggest, ", or a recipe")
    suggest.add_argument("--count", metavar="N", type=int, default=50, help="samples to label (default: 50)")
    changes(suggest)
    suggest.add_argument("--out", metavar="FILE", help="a new CSV file (default: suggestions.csv)")

    predict = command("predict", "cli.predict:main", "run a saved student on files and folders")
    folder(predict, ", or an exported file")
    predict.add_argument("paths", metavar="PATH", nargs="+", help="a file, a folder, or the sample itself")
    predict.add_argument("--out", "--csv", metavar="PATH", help="a new CSV file, or a folder if predictions are files")
    predict.add_argument("--top-k", metavar="N", type=int, default=0, help="add the N likeliest classes")
    predict.add_argument("--probabilities", action="store_true", help="add every class's probability")
    as_json(predict)

    embed = command("embed", "cli.embed:main", "write a saved student's vectors for files and folders")
    folder(embed, ", or an exported file")
    embed.add_argument("paths", metavar="PATH", nargs="+", help="a file, a folder, or the sample itself")
    embed.add_argument("--out", metavar="FILE", required=True, help="a new .npy or .parquet file")
    embed.add_argument("--column", metavar="NAME", help="of a table, the one that holds the samples")
    embed.add_argument("--dimensions", metavar="N", type=int, help="one of the nested sizes that it was trained for")

    evaluate = command("eval", "cli.evaluate:main", "score a finished run's student")
    folder(evaluate, ", or an exported file")
    evaluate.add_argument("--data", metavar="PATH", help="score on this data, in place of the run's validation set")
    evaluate.add_argument(
        "--split", choices=["train", "val", "test", "all"], default="", help="`train` and `all` count trained samples"
    )
    as_json(evaluate)

    calibrate = command(
        "calibrate", "workflows.calibrate:calibrate", "make a finished student's confidences match its accuracy"
    )
    folder(calibrate)
    calibrate.add_argument("--data", metavar="PATH", help="fit on this data, in place of the run's validation set")

    export = command(
        "export", "workflows.export:export", "write the student as one checked file that runs without kdforge"
    )
    folder(export)
    export.add_argument("--format", default="onnx", help="onnx (the default), pt2, executorch, or a plugin's")
    export.add_argument("--int8", action="store_true", help="quantise it, with ranges from training samples")
    export.add_argument("--embedding", action="store_true", help="add the embedding as an output")
    export.add_argument("--raw", action="store_true", help="resize and normalise inside the file, which takes bytes")
    export.add_argument(
        "--max-drop", metavar="POINTS", type=float, default=argparse.SUPPRESS, help="most that int8 may lose"
    )
    export.add_argument("--threads", metavar="N", type=int, help="time the file with N threads (default: all cores)")
    export.add_argument("--data", metavar="PATH", help="use this data in place of the run's")
    export.add_argument("--out", metavar="FILE", help="a new file (default: one in the run's exports/)")

    cache = command("cache", "cli.cache:main", "list or clear stored teacher outputs and the rest of the cache")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    cache.add_argument("entries", metavar="ID", nargs="*", help="only these entries")
    as_json(cache)

    plugins = command("list-plugins", "cli.list_plugins:main", "show what is installed, or one part's options")
    plugins.add_argument("name", metavar="NAME", nargs="?")
    as_json(plugins)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version

        print(f"kdforge {version('kdforge')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    try:
        pkgutil.resolve_name(arguments.pop("function"))(**arguments)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, RunError, KeyboardInterrupt) as error:
        _report(str(error) or "Stopped.")
        return getattr(error, "exit_code", 130)
    except OSError as error:
        if not error.errno:
            raise
        _report(": ".join(str(part) for part in (error.filename, f"{error.strerror}.") if part))
        return (RunError if error.errno in DISK_FULL else UserError).exit_code
    return 0


def _report(message: str) -> None:
    from kdforge.runtime.console import printable

    rank = os.environ.get("RANK", "0")
    print(printable(message if rank == "0" else f"process {rank}: {message}"), file=sys.stderr)
