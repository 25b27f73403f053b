from kdforge import Evaluator, EvaluatorContext, Outputs, Targets


class Cost(Evaluator):
    """`parameters`, and one sample's `multiply_adds` and `latency_ms`, for the student and the teacher.

    Latency is the median in PyTorch and float32, on the run's device. It is measured once, at the end.
    """

    final_only = True

    def __init__(self, context: EvaluatorContext) -> None:
        self._costs = context.costs

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        """It needs no outputs."""

    def compute(self) -> dict[str, float]:
        costs = self._costs().items()  # an exported file's multiply-adds can't be counted, and come as 0
        return {f"{role}.{name}": value for role, cost in costs for name, value in cost.items() if value}
