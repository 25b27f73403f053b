"""Where one image's pixels come from."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import Image

from kdforge import Facts, UserError
from kdforge_plugins.tables.files import stamp_of
from kdforge_plugins.vision.images.decode import BadImage, decode, upright_rgb
from kdforge_plugins.vision.images.likeness import LEAST_SIDE, likeness


class Source:
    __slots__ = ("_bits", "_content")

    name: str
    """Shown to the user."""

    @property
    def bits(self) -> int:
        """The data set's range of 16-bit pixels, or 0 for the image's own."""
        return getattr(self, "_bits", 0)

    @bits.setter
    def bits(self, bits: int) -> None:
        self._bits = bits

    @property
    def content(self) -> bytes:
        """The hash that its decoded pixels are stored under. Empty if they aren't to be stored."""
        return getattr(self, "_content", b"")

    @content.setter
    def content(self, content: bytes) -> None:
        self._content = content

    @property
    def changed_ns(self) -> int:
        """When its file last changed, as `stamp` found it."""
        return 0

    def image(self, least_side: float = float("inf")) -> Image.Image:
        with self.opened() as file:
            return decode(file, least_side, self.bits)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        raise NotImplementedError

    @contextmanager
    def with_filename(self) -> Iterator[None]:
        """Report a fault in reading it as the user's mistake, with its name."""
        try:
            yield
        except BadImage as error:
            raise UserError(f"{self.name}: {error}.") from error

    def stamp(self) -> str | None:
        """Changes whenever the contents could have, so that their hash may be remembered. None: don't remember it."""
        return None

    def checked_hash(self) -> bytes:
        """16 bytes of a hash of the contents as they are stored, and then their `likeness`."""
        with self.opened() as file:
            image = decode(file, LEAST_SIDE, uses_profile=False)  # a copy may have lost its profile
            file.seek(0)
            return file_hash(file) + likeness([image])


def with_bits[Sources: Iterable[Source]](sources: Sources, facts: Facts) -> Sources:
    """The sources, set to a saved student's range of 16-bit pixels. Students of format 1 took all 16 bits."""
    for source in sources:
        source.bits = facts.get("bits", 16)
    return sources


def file_hash(file: BinaryIO) -> bytes:
    hasher = hashlib.sha256()
    while chunk := file.read(2**20):  # `file_digest` takes longer to set up than a small file takes to hash
        hasher.update(chunk)
    return hasher.digest()[:16]


class File(Source):
    __slots__ = ("_stamp", "name")

    def __init__(self, path: str) -> None:
        self.name = path
        self._stamp: str | None = None

    def stamp(self) -> str | None:
        try:
            self._stamp = stamp_of(os.stat(self.name))  # noqa: PTH116
        except OSError:
            return None
        return self._stamp

    @property
    def changed_ns(self) -> int:
        return int(self._stamp.rpartition(":")[2]) if self._stamp else 0

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            file = open(self.name, "rb")  # noqa: PTH123, SIM115
        except OSError as error:
            raise BadImage(f"can't be read ({error.strerror})") from error
        with file:
            yield file
            # Outputs for new contents must not be stored under the hash of the old.
            if self._stamp not in (None, stamp_of(os.fstat(file.fileno()))):
                raise BadImage("changed while kdforge was using it")


class Picture(Source):
    """An image that the caller has opened with Pillow."""

    __slots__ = ("_picture", "name")

    def __init__(self, picture: Image.Image, name: str) -> None:
        self._picture, self.name = picture, name

    def image(self, least_side: float = float("inf")) -> Image.Image:
        return upright_rgb(self._picture.copy(), self.bits)


class Pixels(Source):
    """An (H, W) or (H, W, 3) array of bytes."""

    __slots__ = ("_array", "name")

    def __init__(self, array: np.ndarray, name: str) -> None:
        self._array, self.name = array, name

    def image(self, least_side: float = float("inf")) -> Image.Image:
        return Image.fromarray(self._array).convert("RGB")

    def stamp(self) -> str:
        return hashlib.sha256(repr(self._array.shape).encode() + self._array.tobytes()).hexdigest()[:32]

    def checked_hash(self) -> bytes:
        return bytes.fromhex(self.stamp()) + likeness([self.image()])
