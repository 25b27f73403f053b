"""What every data set of pixels shares: the scan, near copies, and the range of 16-bit files."""

from dataclasses import dataclass
from typing import Annotated, Any

from kdforge import SampleHashes
from kdforge_plugins.tables.dataset import RowDataset
from kdforge_plugins.tables.rows import Row
from kdforge_plugins.vision.datasets.scan import scan
from kdforge_plugins.vision.images.likeness import bits_in_use, sample_hashes
from kdforge_plugins.vision.images.sources import with_bits


@dataclass(eq=False, kw_only=True)
class Pictured(RowDataset):
    near_copies: Annotated[bool, "take one that was resized or saved again for a copy"] = True

    def scanned(self, sources: list[Any]) -> list[bytes | str]:
        return scan(sources, getattr(self, "path", None), self.noun, self.console)

    def hashes_of(self, rows: list[Row]) -> SampleHashes:
        return sample_hashes([row.likeness for row in rows], self.near_copies)

    def prepare(self, rows: list[Row]) -> None:
        saved = {} if self.context.format == 1 else self.context.scored_facts
        bits = bits_in_use([row.likeness for row in rows]) if saved is None else saved.get("bits", 16)
        self.facts = {**self.facts, "bits": bits}
        with_bits((row.source for row in rows), self.facts)
        if saved is None and 0 < bits < 16:
            self.console.note(f"The 16-bit files use {bits} bits, so {2**bits - 1:,} is white.")
