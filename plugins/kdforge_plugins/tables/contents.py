"""What a column holds, told by its cells, for tables whose headers don't say."""

import re
from collections.abc import Collection, Iterable

from kdforge import UserError
from kdforge_plugins.tables.rows import UNLABELLED, some
from kdforge_plugins.tables.table_file import TableFile, plain_name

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


def flag_columns(table_file: TableFile, columns: Iterable[int]) -> list[int]:
    """Those of yes and no."""
    flags = [at for at in columns if all(cells[at].lower() in (*YES, *NO) for _, cells in table_file.rows)]
    return [at for at in flags if any(cells[at] for _, cells in table_file.rows)]


def number_columns(table_file: TableFile, columns: Iterable[int]) -> list[int]:
    """Those that are mostly numbers and don't just count the rows. One that is named as a score stands alone."""
    names = {at: plain_name(table_file.header[at]) for at in columns}
    found = []
    for at in (at for at, name in names.items() if not re.fullmatch("(row|image|img)?(id|idx|index)|unnamed:0", name)):
        filled = [cells[at] for _, cells in table_file.rows if cells[at]]
        found += [at] * (
            2 * sum(bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", cell)) for cell in filled) > len(filled)
        )
    return [at for at in found if names[at] in ("score", "rating", "value", "y")][:1] or found


def joined_by(mark: str, labels: list[str]) -> list[str]:
    """Names hold such marks too, so it takes mixtures of other labels, or more labels than there are words."""
    parts = {label: [part.strip() for part in label.split(mark) if part.strip()] for label in labels}
    joined = [label for label in labels if len(parts[label]) > 1]
    mixtures = [label for label in joined if all(part in parts for part in parts[label])]
    if 4 * len(mixtures) >= len(labels) or (mixtures and mark != " "):
        return mixtures
    words, lengths = {part for each in parts.values() for part in each}, set(map(len, parts.values()))
    varies = len(lengths) > 2
    return joined if varies and (len(labels) > 1.5 * len(words) or (mark != " " and _recur(parts.values()))) else []


def _recur(lists: Iterable[list[str]]) -> bool:
    """Whether some name stands both first and later. In a path of classes, as `animal|dog`, none does."""
    firsts, later = set(), set()
    for first, *others in lists:
        firsts.add(first)
        later.update(others)
    return len(firsts & later) > 2


def misread(cause: str, kind: str, otherwise: str = "") -> UserError:
    """For labels that are plainly no single class."""
    return UserError(f'{cause} Set this to "{kind}". {otherwise}'.strip(), "labels", fix=kind)


def without_one_hot(table_file: TableFile, columns: Iterable[int]) -> TableFile:
    """With one column "label" in place of a column of 0 and 1 for each class, if it has those."""
    flags = flag_columns(table_file, columns)
    names = [[table_file.header[at] for at in flags if cells[at].lower() in YES] for _, cells in table_file.rows]
    for (number, _), own in zip(table_file.rows, names, strict=True):
        if len(own) > 1:
            cause = f"row {number} of {table_file.path} has several labels ({some(own)})."
            raise misread(cause, "several", "For one class a sample, name its column in data.label_column.")
    if len(flags) < 2 or 2 * sum(map(bool, names)) <= len(names):
        return table_file
    kept = [at for at in range(len(table_file.header)) if at not in flags]
    labels = (own[0] if own and own[0].lower() not in UNLABELLED else "" for own in names)
    rows = [
        (number, [*(cells[at] for at in kept), label])
        for (number, cells), label in zip(table_file.rows, labels, strict=True)
    ]
    return TableFile(table_file.path, [*(table_file.header[at] for at in kept), "label"], rows)


def kind_of(labels: Iterable[object]) -> str:
    """ "several" or "numbers" for labels whose Python types say so, or else nothing."""
    lists = [label if isinstance(label, list) else [label] for label in labels if isinstance(label, list | float)]
    numbers = {item for each in lists for item in each if isinstance(item, float) and item == item}
    are_single = all(len(each) == 1 for each in lists)
    return "" if not lists else "numbers" if numbers - {0, 1} or (numbers and are_single) else "several"
