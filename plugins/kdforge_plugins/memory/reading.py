"""One way to read a sample, whatever holds the data."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas
from PIL import Image
from torch import Tensor
from torch.utils import data
from torchvision import datasets

from kdforge import UserError
from kdforge_plugins.tables.columns import COMMON_NAMES, IMAGE_NAMES
from kdforge_plugins.tables.rows import some
from kdforge_plugins.tables.table_file import plain_name
from kdforge_plugins.text.dataset import NAMES as TEXT_NAMES

_MODEL_INPUTS = ("pixel_values", "input_values", "input_features", "input_ids", "attention_mask", "token_type_ids")
_LABEL_NAMES = (*COMMON_NAMES["label"], ("finelabel", "y", "score"))


@dataclass(frozen=True)
class Reading:
    """`at(index)` gives a sample's inputs, and its label or None. `names` are those of whole-number labels.

    Data is `fixed` if nothing but stored values stands behind it, so that reading it twice gives the same.
    """

    at: Callable[[int], tuple[Any, Any]]
    length: int
    fixed: bool
    names: list[str] = field(default_factory=list)


def reading_of(given: Any) -> Reading:
    if isinstance(given, data.DataLoader):
        raise UserError("is a DataLoader, and kdforge makes the batches itself. Give its `dataset`.")
    if isinstance(given, data.Subset) and type(given).__getitem__ is data.Subset.__getitem__:
        whole, indices = reading_of(given.dataset), [int(index) for index in given.indices]
        return replace(whole, at=lambda index: whole.at(indices[index]), length=len(indices))
    if type(given) is data.TensorDataset:
        given = given.tensors
    is_folder = type(given) is datasets.ImageFolder and given.loader is datasets.folder.default_loader
    if is_folder and not (given.transform or given.target_transform):
        return Reading(given.samples.__getitem__, len(given), True, given.classes)
    if isinstance(given, tuple | Mapping | pandas.DataFrame):
        return _of_columns(given)
    if isinstance(given, data.IterableDataset) or not (hasattr(given, "__len__") and hasattr(given, "__getitem__")):
        raise UserError(f"should have a length and take an index, and this {type(given).__name__} doesn't.")
    if hasattr(given, "features") and hasattr(given, "with_format"):
        return _of_hugging_face(given)
    names = None if getattr(given, "target_transform", None) else getattr(given, "classes", None)
    are_names = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return Reading(
        lambda index: _parted(given[index]),
        len(given),
        isinstance(given, list | np.ndarray | Tensor),
        list(names) if names and are_names and len(set(names)) == len(names) else [],
    )


def _of_columns(given: Any) -> Reading:
    """`(inputs, labels)`, or a table of named columns."""
    if isinstance(given, tuple):
        if len(given) not in (1, 2):
            raise UserError(f"should be (inputs, labels), not {len(given)} things. Put several inputs in a dict.")
        named = given[0] if isinstance(given[0], Mapping) else {"": given[0]}
        inputs, labels = {name: _plain(column) for name, column in named.items()}, [_plain(each) for each in given[1:]]
        lengths = {len(column) for column in (*inputs.values(), *labels)}

        def at(index: int) -> tuple[Any, Any]:
            own = {name: column[index] for name, column in inputs.items()}
            return own.get("", own), labels[0][index] if labels else None
    else:
        columns = {str(name): _plain(given[name]) for name in given}
        lengths = set(map(len, columns.values()))

        def at(index: int) -> tuple[Any, Any]:
            return _parted({name: column[index] for name, column in columns.items()})

    if len(lengths) != 1:
        raise UserError(f"has parts of different lengths: {some(map(str, sorted(lengths)))}.")
    names = getattr(given[1], "columns", ()) if isinstance(given, tuple) and len(given) == 2 else ()
    return Reading(at, lengths.pop(), True, list(map(str, names)))


def _plain(column: Any) -> Any:
    """pandas would take an index for a row's name."""
    if not hasattr(column, "__len__") or isinstance(column, str):
        raise UserError(f"should hold arrays or lists, not a {type(column).__name__}.")
    return column.to_numpy() if isinstance(column, pandas.DataFrame | pandas.Series) else column


def _of_hugging_face(given: Any) -> Reading:
    label = _column(given.features, _LABEL_NAMES)
    feature = given.features.get(label)
    names = list(getattr(feature, "names", None) or getattr(getattr(feature, "feature", None), "names", None) or ())
    if given.format["type"] == "custom":
        return Reading(lambda index: _parted(given[index]), len(given), False, names)
    pictures = [name for name, feature in given.features.items() if type(feature).__name__ == "Image"]
    if pictures and set(_MODEL_INPUTS).isdisjoint(given.features):  # kdforge's decoder takes the bytes
        given = given.with_format(None).cast_column(pictures[0], type(given.features[pictures[0]])(decode=False))
        return Reading(partial(_encoded_row, given, pictures[0], label), len(given), True, names)
    given = given.with_format("numpy", columns=[name for name in given.format["columns"] if name not in pictures])
    return Reading(lambda index: _parted(given[index]), len(given), True, names)


def _encoded_row(given: Any, picture: str, label: str | None, index: int) -> tuple[Any, Any]:
    row = given[index]
    return row[picture]["bytes"] or row[picture]["path"], row.get(label)


def _parted(sample: Any) -> tuple[Any, Any]:
    """Its inputs and its label."""
    if isinstance(sample, tuple | list) and len(sample) == 2 and not isinstance(sample[0], int | float):
        return sample[0], sample[1]
    if isinstance(sample, tuple):
        if len(sample) != 1:
            raise UserError(f"a sample should be (inputs, label), not {len(sample)} things.")
        return sample[0], None
    if not isinstance(sample, Mapping):
        return sample, None
    label = _column(sample, _LABEL_NAMES)
    rest = {name: value for name, value in sample.items() if name != label}
    return _inputs_in(rest), None if label is None else sample[label]


def _inputs_in(columns: dict[str, Any]) -> Any:
    if known := {name: columns[name] for name in _MODEL_INPUTS if name in columns}:
        return known["pixel_values"] if list(known) == ["pixel_values"] else known
    pictures = [value for value in columns.values() if isinstance(value, Image.Image)]
    if named := [name for names in (TEXT_NAMES["text"], TEXT_NAMES["pair"]) if (name := _column(columns, names))]:
        return pictures[0] if pictures else tuple(columns[name] for name in named)
    arrays = {name: value for name, value in columns.items() if isinstance(value, Tensor | np.ndarray) and value.ndim}
    words = [value for value in columns.values() if isinstance(value, str | os.PathLike)]
    if named_image := _column(columns, IMAGE_NAMES):
        words = [columns[named_image]]
    for found in (pictures, list(arrays.values()), words):
        if len(found) == 1:
            return found[0]
    if not arrays:
        raise UserError(f"can't tell which of {some(columns)} holds the inputs. Give (inputs, labels).")
    return arrays


def _column(columns: Mapping[str, Any], names: Sequence[Sequence[str]]) -> str | None:
    return next((column for usual in names for column in columns if plain_name(column) in usual), None)
