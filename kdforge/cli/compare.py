"""`kdforge compare`."""

from collections.abc import Sequence
from typing import Any

from kdforge.workflows.compare import compare


def main(recipes: Sequence[str], **options: Any) -> None:
    compare(*recipes, **options)
