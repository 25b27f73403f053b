"""`search.json`: what a search has decided, and the time that it has used."""

import time
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.record import refuse_changed_contents, refuse_changed_recipe
from kdforge.recipe.options import plain
from kdforge.recipe.schema import Table
from kdforge.runtime.console import Console, duration
from kdforge.workflows.searching.request import Request

JOURNAL_FILE = "search.json"


class Journal:
    """A search that continues takes the same steps again, and gets back what they gave the first time."""

    def __init__(
        self, folder: RunFolder, request: Request, tables: Table, contents: dict[str, str], started: float
    ) -> None:
        self._folder, self.path, self.total = folder, folder.path, 60 * request.minutes
        asked = {"request": plain(request), "tables": tables, "contents": contents}
        before = folder.read(JOURNAL_FILE) or asked | {"spent": 0, "done": {}}
        refuse_changed_recipe(*(each["request"] | each["tables"] | {"minutes": None} for each in (before, asked)))
        refuse_changed_contents(before["contents"], contents)
        self._asked, self._done, self._started = asked, before["done"], started - before["spent"]

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.total - self.spent

    def announce(self, title: str, console: Console) -> None:
        console.note(f"== {title} ({duration(max(self.left, 0))} left)")

    def once[Value](self, step: str, kind: type[Value], compute: Callable[[], Value]) -> Value:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        if step not in self._done:
            self._done[step] = adapter.dump_python(compute(), mode="json")
            self.save()
        return adapter.validate_python(self._done[step])

    def save(self) -> None:
        """Nothing is written before the first step is done, so a search that is refused leaves no folder."""
        if self._done:
            self._folder.write(JOURNAL_FILE, self._asked | {"spent": self.spent, "done": self._done})
