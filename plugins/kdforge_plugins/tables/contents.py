"""What a column holds, told by its cells, for tables whose headers don't say."""

import re
from collections.abc import Collection, Iterable

from kdforge import UserError
from kdforge_plugins.tables.rows import UNLABELLED, some
from kdforge_plugins.tables.table_file import TableFile

YES, NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no", "")
_SAMPLED_ROWS, _LEAST_WORDS = 200, 3


def others_than(table_file: TableFile, taken: Collection[int | None]) -> list[int]:
    return [number for number, name in enumerate(table_file.header) if name and number not in taken]


def class_columns(table_file: TableFile, columns: Iterable[int]) -> list[int]:
    """Those whose values repeat. Beside a nameless column of words, nameless numbers are sizes or boxes."""
    values = {number: [cells[number] for _, cells in table_file.rows if cells[number]] for number in columns}
    repeating = [number for number, cells in values.items() if 2 <= len(set(cells)) <= len(cells) / 2]
    worded = [number for number in repeating if not re.fullmatch(r"[-\d.]+", values[number][0])]
    return worded if len(worded) == 1 and table_file.is_headerless else repeating


def text_columns(table_file: TableFile, columns: Iterable[int]) -> list[int]:
    """Those of sentences, few of which repeat."""
    sample = [cells for _, cells in table_file.rows[:: -(-len(table_file.rows) // _SAMPLED_ROWS) or 1]]
    sentences = {at: {cells[at] for cells in sample if len(cells[at].split()) >= _LEAST_WORDS} for at in columns}
    return [number for number, found in sentences.items() if 2 * len(found) > len(sample)]


def without_one_hot(table_file: TableFile, columns: Iterable[int]) -> TableFile:
    """With one column "label" in place of a column of 0 and 1 for each class, if it has those."""
    flags = [at for at in columns if all(cells[at].lower() in (*YES, *NO) for _, cells in table_file.rows)]
    flags = [at for at in flags if any(cells[at] for _, cells in table_file.rows)]
    names = [[table_file.header[at] for at in flags if cells[at].lower() in YES] for _, cells in table_file.rows]
    if len(flags) < 2 or 2 * sum(map(bool, names)) <= len(names):
        return table_file
    for (number, _), own in zip(table_file.rows, names, strict=True):
        if len(own) > 1:
            raise UserError(
                f"row {number} of {table_file.path} has several labels ({some(own)}), and a sample has one class. "
                "Name one column here.",
                "label_column",
            )
    kept = [at for at in range(len(table_file.header)) if at not in flags]
    labels = (own[0] if own and own[0].lower() not in UNLABELLED else "" for own in names)
    rows = [
        (number, [*(cells[at] for at in kept), label])
        for (number, cells), label in zip(table_file.rows, labels, strict=True)
    ]
    return TableFile(table_file.path, [*(table_file.header[at] for at in kept), "label"], rows)
