"""What a column holds, told by its cells, for tables whose headers don't say."""

import re
from collections.abc import Collection, Iterable

from kdforge import UserError
from kdforge_plugins.datasets.rows import UNLABELLED, some
from kdforge_plugins.datasets.sheet import Sheet

YES, NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no", "")
_SAMPLED_ROWS, _LEAST_WORDS = 200, 3


def others_than(sheet: Sheet, taken: Collection[int | None]) -> list[int]:
    return [number for number, name in enumerate(sheet.header) if name and number not in taken]


def class_columns(sheet: Sheet, columns: Iterable[int]) -> list[int]:
    """Those whose values repeat. Beside a nameless column of words, nameless numbers are sizes or boxes."""
    values = {number: [cells[number] for _, cells in sheet.rows if cells[number]] for number in columns}
    repeating = [number for number, cells in values.items() if 2 <= len(set(cells)) <= len(cells) / 2]
    worded = [number for number in repeating if not re.fullmatch(r"[-\d.]+", values[number][0])]
    return worded if len(worded) == 1 and sheet.is_headerless else repeating


def text_columns(sheet: Sheet, columns: Iterable[int]) -> list[int]:
    """Those of sentences, few of which repeat."""
    sample = [cells for _, cells in sheet.rows[:: -(-len(sheet.rows) // _SAMPLED_ROWS) or 1]]
    sentences = {at: {cells[at] for cells in sample if len(cells[at].split()) >= _LEAST_WORDS} for at in columns}
    return [number for number, found in sentences.items() if 2 * len(found) > len(sample)]


def without_one_hot(sheet: Sheet, columns: Iterable[int]) -> Sheet:
    """With one column "label" in place of a column of 0 and 1 for each class, if it has those."""
    flags = [at for at in columns if all(cells[at].lower() in (*YES, *NO) for _, cells in sheet.rows)]
    flags = [at for at in flags if any(cells[at] for _, cells in sheet.rows)]
    names = [[sheet.header[at] for at in flags if cells[at].lower() in YES] for _, cells in sheet.rows]
    if len(flags) < 2 or 2 * sum(map(bool, names)) <= len(names):
        return sheet
    for (number, _), own in zip(sheet.rows, names, strict=True):
        if len(own) > 1:
            raise UserError(
                f"row {number} of {sheet.path} has several labels ({some(own)}), and a sample has one class. "
                "Name one column here.",
                "label_column",
            )
    kept = [at for at in range(len(sheet.header)) if at not in flags]
    labels = (own[0] if own and own[0].lower() not in UNLABELLED else "" for own in names)
    rows = [
        (number, [*(cells[at] for at in kept), label])
        for (number, cells), label in zip(sheet.rows, labels, strict=True)
    ]
    return Sheet(sheet.path, [*(sheet.header[at] for at in kept), "label"], rows)
