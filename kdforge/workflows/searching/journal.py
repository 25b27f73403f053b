"""`search.json`: what a search has decided, and the time that it has used."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import TypeAdapter

from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.record import refuse_changed_contents, refuse_changed_recipe
from kdforge.recipe.options import plain
from kdforge.recipe.schema import Table
from kdforge.workflows.searching.request import Request

JOURNAL_FILE = "search.json"
_SECONDS_BETWEEN_SAVES = 10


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
        self._saving = threading.Lock()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.total - self.spent

    def once[Value](self, step: str, kind: type[Value], compute: Callable[[], Value]) -> Value:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        if step not in self._done:
            self._done = self._done | {step: adapter.dump_python(compute(), mode="json")}  # a save may be reading it
            self._save()
        return adapter.validate_python(self._done[step])

    @contextmanager
    def keeping_time(self) -> Iterator[None]:
        """Save now and then, so that the time before a kill is counted too."""
        ended = threading.Event()

        def keep() -> None:
            while not ended.wait(_SECONDS_BETWEEN_SAVES):
                with suppress(OSError):  # the search's own next write will report it
                    self._save()

        (keeper := threading.Thread(target=keep, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            keeper.join()
            self._save()

    def _save(self) -> None:
        """Nothing is written before the first step is done, so a search that is refused leaves no folder."""
        with self._saving:
            if self._done:
                self._folder.write(JOURNAL_FILE, self._asked | {"spent": self.spent, "done": self._done})
