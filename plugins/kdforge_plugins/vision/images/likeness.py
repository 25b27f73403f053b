"""What a scan keeps of decoded pixels, so that copies can be found under any encoding and at any size."""

import hashlib
from collections.abc import Sequence

import imagehash
import numpy as np
from PIL import Image

from kdforge import SampleHashes

LEAST_SIDE = 32
_SIDE, _SKETCH_SIDE, _LEAST_CONTRAST = 32, 6, 8
_EXACT, _PERCEPTUAL, _SKETCH = 8, 8, _SKETCH_SIDE**2 + 3


def likeness(images: Sequence[Image.Image]) -> bytes:
    """A hash of all their pixels, the bits that 16-bit pixels use, and each one's perceptual hash and sketch."""
    hasher, coarse = hashlib.sha256(), []
    for image in images:
        hasher.update(repr(image.size).encode())
        hasher.update(image.tobytes())
        small = image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, reducing_gap=3)
        grey = small.convert("L")
        darkest, lightest = grey.getextrema()
        # A flat picture has no structure to hash, so it gets bits that are like no other's.
        is_flat = lightest - darkest < _LEAST_CONTRAST  # type: ignore[operator]
        coarse.append(hasher.digest()[-_PERCEPTUAL:] if is_flat else np.packbits(imagehash.phash(grey).hash).tobytes())
        # JPEG blurs colour far more than brightness, so only the mean colour is kept.
        coarse += [grey.resize((_SKETCH_SIDE,) * 2, Image.Resampling.BILINEAR).tobytes(), small.reduce(_SIDE).tobytes()]
    return b"".join([hasher.digest()[:_EXACT], bytes([max(image.info.get("bits", 0) for image in images)]), *coarse])


def sample_hashes(likenesses: list[bytes], near: bool) -> SampleHashes:
    """Without `near`, only exact copies will be found."""
    if not (near and likenesses):
        return SampleHashes.of(likenesses)
    count, table = len(likenesses), np.frombuffer(b"".join(likenesses), np.uint8).reshape(len(likenesses), -1)
    coarse = table[:, _EXACT + 1 :].reshape(count, -1, _PERCEPTUAL + _SKETCH)
    perceptual, sketch = (part.reshape(count, -1) for part in np.split(coarse, [_PERCEPTUAL], 2))
    return SampleHashes(SampleHashes.of(likenesses).exact, perceptual, sketch)


def bits_in_use(likenesses: list[bytes]) -> int:
    """By 99 in 100 of the 16-bit images, so that an odd one doesn't darken the others. 0 if there are none."""
    used = [each[_EXACT] for each in likenesses if each[_EXACT]]
    return int(np.quantile(used, 0.99, method="inverted_cdf")) if used else 0
