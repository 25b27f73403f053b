from collections import defaultdict
from typing import Any

import numpy as np

from kdforge import Evaluator, EvaluatorContext, Outputs, Targets, UserError, require
from kdforge_plugins.vision.super_resolution.pixels import as_bytes, bicubic

_ROUNDING = 1 / 12  # the squared error of rounding to bytes; without a floor, one blank picture would score infinity


def _skimage(module: str) -> Any:
    return require(f"skimage.{module}", "super-resolution", key="", package="scikit-image")


def _luma(picture: np.ndarray, border: int) -> np.ndarray:
    return _skimage("color").rgb2ycbcr(picture[border:-border, border:-border])[..., 0]


def psnr(picture: np.ndarray, sharp: np.ndarray, scale: int) -> float:
    error = np.square(_luma(picture, scale) - _luma(sharp, scale)).mean()
    return float(10 * np.log10(255**2 / max(error, _ROUNDING)))


def ssim(picture: np.ndarray, sharp: np.ndarray, scale: int) -> float:
    lumas = _luma(picture, scale), _luma(sharp, scale)
    similarity = _skimage("metrics").structural_similarity
    return similarity(*lumas, data_range=255, gaussian_weights=True, use_sample_covariance=False)


def versions(student: Outputs, teacher: Outputs, sharp: np.ndarray, scale: int) -> dict[str, np.ndarray]:
    """A batch of pictures from each way of enlarging."""
    models = {"student": student.prediction, "teacher": teacher.prediction}
    made = {role: as_bytes(prediction) for role, prediction in models.items() if prediction is not None}
    return {"bicubic": np.stack([bicubic(picture, scale) for picture in sharp])} | made


class Fidelity(Evaluator):
    """`psnr` in dB and `ssim`, for `student`, `teacher` and `bicubic`: the mean over the validation pictures.

    As papers do, it rounds to bytes, takes the BT.601 luma, and leaves out a border as wide as the scale. SSIM has
    the Gaussian window of Wang et al. 2004. A picture scores at most 58.9 dB.
    """

    def __init__(self, context: EvaluatorContext) -> None:
        if "scale" not in context.facts:
            raise UserError('needs data with a scale, such as use = "photographs".')
        self._scale = context.facts["scale"]
        self._scores: dict[str, list[float]] = defaultdict(list)

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        sharp = as_bytes(targets.truth)
        for role, pictures in versions(student, teacher, sharp, self._scale).items():
            for measure in (psnr, ssim):
                pairs = zip(pictures, sharp, strict=True)
                self._scores[f"{role}.{measure.__name__}"] += [measure(*pair, self._scale) for pair in pairs]

    def compute(self) -> dict[str, float]:
        return {name: float(np.mean(scores)) for name, scores in self._scores.items()}
