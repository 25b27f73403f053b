"""A linear classifier on fixed embeddings, with its regularisation chosen by cross-validation."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

VERSION = 2  # of stored probes: raise it whenever the same samples would give another fit
# Penalties on the squared weights, beside the loss summed over the samples, from the strongest down.
PENALTIES = (3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
_FOLDS = 5
_ENOUGH_HELD_OUT = 2000  # with this many in a fold, further folds only cost time
_MOST_STEPS = 100
_LARGE = 10_000_000  # samples times classes
_PART_CLASSES, _PART_SAMPLES, _LARGE_STEPS = 100, 20_000, 15
_CHUNK_NUMBERS = 2**22


def fit_probe(
    embeddings: Tensor,
    labels: Tensor,
    classes: int,
    advance: Callable[[int], None] = lambda count: None,
    given: tuple[Tensor, Tensor] | None = None,
) -> dict[str, Tensor]:
    """`weight` and `bias` for raw embeddings (N, D). `advance` is called len(PENALTIES) + 1 times in all.

    `labels` are classes, (N,), or a 0 or 1 for each of several labels, (N, classes). `given` holds logits
    (N, classes) that the probe's are added to, and which classes it may add to; the others' rows stay zero.
    """
    mean, spread = embeddings.mean(0), embeddings.std(0, correction=0)
    spread = spread.clamp(min=1e-3 * float(spread.mean()) or 1.0)  # a nearly dead feature must not be blown up
    points = (embeddings - mean).div_(spread)
    problem = (_Problem if labels.ndim == 1 else _SeveralLabels)(points, labels, classes, given)
    if len(labels) * classes > _LARGE:
        penalty, _ = _cross_validated(_part_of(points, labels, given), advance)
        fit = _in_few_steps(problem, penalty)
    else:
        penalty, start = _cross_validated(problem, advance)
        fit = problem.solve(labels.new_ones(len(labels), dtype=torch.bool), penalty, start, 1e-5)
    advance(1)
    weight, bias = problem.unpack(fit)
    weight = weight / spread
    return {"weight": weight, "bias": bias - weight @ mean, "penalty": torch.tensor(penalty)}


def _cross_validated(problem: _Problem, advance: Callable[[int], None]) -> tuple[float, Tensor]:
    """The best penalty, and the mean of the folds' fits under it."""
    fold_of = _stratified_folds(problem.labels)
    folds = range(min(_FOLDS, -(-_ENOUGH_HELD_OUT * _FOLDS // len(fold_of))))
    held_out = [fold_of == fold for fold in folds if (fold_of == fold).any()]
    fits = [problem.start() for _ in held_out]
    best_loss, best_penalty, best_fit = float("inf"), 30.0, problem.start()
    tried = 0
    for penalty in PENALTIES if held_out else ():
        fits = [problem.solve(~held, penalty, fit) for held, fit in zip(held_out, fits, strict=True)]
        loss = sum(problem.loss(held, fit) for held, fit in zip(held_out, fits, strict=True))
        if loss > best_loss:  # past the minimum, weaker penalties only overfit more, and converge more slowly
            break
        best_loss, best_penalty, best_fit, tried = loss, penalty, torch.stack(fits).mean(0), tried + 1
        advance(1)
    advance(len(PENALTIES) - tried)
    return best_penalty, best_fit


def _part_of(points: Tensor, labels: Tensor, given: tuple[Tensor, Tensor] | None) -> _Problem:
    """Some of the classes, to choose the penalty on. It stands beside a sum, so it hardly depends on their size."""
    if labels.ndim == 2:
        rows = _shuffled(len(labels), labels.device)[:_PART_SAMPLES]
        kept = _shuffled(labels.shape[1], labels.device)[:_PART_CLASSES]
        return _SeveralLabels(points[rows], labels[rows][:, kept], len(kept), None)
    present = labels[_shuffled(len(labels), labels.device)[:_PART_SAMPLES]].unique()
    present = present[_shuffled(len(present), labels.device)]
    is_fixed = torch.zeros_like(present) if given is None else (~given[1][present]).long()
    kept = present[is_fixed.argsort(stable=True)[:_PART_CLASSES]].sort().values
    rows = torch.isin(labels, kept).nonzero()[:, 0]
    rows = rows[_shuffled(len(rows), labels.device)[:_PART_SAMPLES]]
    known = given and (given[0][rows][:, kept], given[1][kept])
    return _Problem(points[rows], torch.searchsorted(kept, labels[rows]), len(kept), known)


def _in_few_steps(problem: _Problem, penalty: float) -> Tensor:
    """Later steps, or a better penalty, would mostly change how sure it is. A few held-out samples set that."""
    labels = problem.labels
    count = min(len(labels) // 50, _ENOUGH_HELD_OUT)
    held = (_shuffled(len(labels), labels.device) < count * _FOLDS) & (_stratified_folds(labels) == 0)
    fit = problem.solve(~held, penalty, problem.start(), 1e-5, _LARGE_STEPS)
    factors = sorted((2 ** (step / 8) for step in range(-8, 9)), key=lambda factor: abs(factor - 1))
    return fit * min(factors, key=lambda factor: problem.loss(held, fit * factor))


def _shuffled(count: int, device: torch.device) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(device)


def held_out_hits(embeddings: Tensor, labels: Tensor, classes: int, folds: int = 2) -> Tensor:
    """For each sample, 1 if a probe fitted on the other folds gets it right. Needs two samples."""
    fold_of, hits = labels.argsort(stable=True).argsort() % folds, torch.zeros(len(labels))
    for held in (fold_of == fold for fold in fold_of.unique()):
        probe = fit_probe(embeddings[~held], labels[~held], classes)
        hits[held] = (F.linear(embeddings[held], probe["weight"], probe["bias"]).argmax(1) == labels[held]).float()
    return hits


def _stratified_folds(labels: Tensor) -> Tensor:
    """Each sample's fold. The only sample of a class is in none, since nothing could predict it."""
    if labels.ndim == 2:
        return _shuffled(len(labels), labels.device) % _FOLDS
    folds = torch.empty_like(labels)
    folds[labels.argsort(stable=True)] = torch.arange(len(labels), device=labels.device) % _FOLDS
    return folds.masked_fill(labels.bincount()[labels] < 2, -1)


class _Problem:
    """Penalised logistic regression by L-BFGS, along the data's principal axes.

    Rotating changes neither the loss nor the penalty, and lets each axis be scaled by its curvature, which takes the
    solver from hundreds of steps to tens.
    """

    def __init__(self, points: Tensor, labels: Tensor, classes: int, given: tuple[Tensor, Tensor] | None) -> None:
        variances, axes = torch.linalg.eigh((points.T @ points).cpu().double())
        kept = min(points.shape)
        self._axes = axes[:, -kept:].to(points)
        self._points = F.pad(points @ self._axes, (0, 1), value=1.0)
        self._energy = F.pad(variances[-kept:].clamp(min=0).to(points), (0, 1), value=len(points))
        self.labels, self._classes, self._flatness = labels, classes, float(classes)
        self._offsets, self._free = given or (points.new_zeros(len(points), 1), points.new_ones(classes))

    def start(self) -> Tensor:
        return self._points.new_zeros(self._classes, self._points.shape[1])

    def unpack(self, fit: Tensor) -> tuple[Tensor, Tensor]:
        return fit[:, :-1] @ self._axes.T, fit[:, -1]

    def loss(self, rows: Tensor, fit: Tensor) -> float:
        logits = self._points[rows] @ fit.T + self._offsets[rows]
        return float(self._loss_and_errors(logits, self.labels[rows])[0])

    def _loss_and_errors(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and its gradient on the logits."""
        log_odds, truth = logits.log_softmax(1), labels[:, None]
        loss = -log_odds.gather(1, truth).sum()
        errors = log_odds.clamp_(min=-40).exp_()  # subnormal numbers would slow the product that follows
        return loss, errors.scatter_add_(1, truth, errors.new_full(truth.shape, -1))

    def solve(
        self, rows: Tensor, penalty: float, start: Tensor, tolerance: float = 1e-4, steps: int = _MOST_STEPS
    ) -> Tensor:
        points, labels = (self._points, self.labels) if rows.all() else (self._points[rows], self.labels[rows])
        offsets = self._offsets[rows]
        penalties = F.pad(torch.full_like(self._energy[:-1], penalty), (0, 1), value=0.01)  # finite for an empty class
        scale = ((penalties + 0.3 * self._energy / self._flatness) / len(points)).rsqrt()
        scaled = start / scale
        size = max(1, _CHUNK_NUMBERS // self._classes)

        def objective() -> Tensor:
            fit = scaled * scale
            gradient = fit * penalties
            parts = [(gradient * fit).sum() / 2]
            for chunk, offset, truth in zip(*(x.split(size) for x in (points, offsets, labels)), strict=True):
                loss, errors = self._loss_and_errors((chunk @ fit.T).add_(offset), truth)
                parts.append(loss)
                gradient.addmm_(errors.T, chunk)
            scaled.grad = gradient * self._free[:, None] * scale / len(points)
            return torch.stack(parts).cpu().double().sum() / len(points)

        torch.optim.LBFGS(
            [scaled], max_iter=steps, history_size=10, tolerance_change=tolerance, line_search_fn="strong_wolfe"
        ).step(objective)
        return scaled * scale


class _SeveralLabels(_Problem):
    """A yes or no for each label, starting from how common it is."""

    def __init__(self, points: Tensor, labels: Tensor, classes: int, given: tuple[Tensor, Tensor] | None) -> None:
        super().__init__(points, labels, classes, given)
        self._shares = (labels.sum(0) + 0.5) / (len(labels) + 1)
        self._flatness = 1 / float((self._shares * (1 - self._shares)).mean())

    def start(self) -> Tensor:
        return torch.cat([super().start()[:, :-1], self._shares.logit()[:, None]], 1)

    def _loss_and_errors(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        return loss, logits.clamp(min=-40).sigmoid_().sub_(labels)
