"""`kdforge embed`."""

from collections.abc import Sequence

from kdforge.runtime import devices
from kdforge.runtime.console import Console
from kdforge.workflows.embed import new_vector_file, write_embeddings
from kdforge.workflows.predict import Predictor


def main(
    folder: str, paths: Sequence[str], out: str, column: str | None, dimensions: int | None, trust_code: bool
) -> None:
    console, path = Console(), new_vector_file(out)
    devices.keep_freed_memory()
    devices.fit_threads_to_cores()
    predictor = Predictor(folder, console, trust_code)
    write_embeddings(predictor, predictor.task.from_arguments(paths), path, column, dimensions, console)
