from kdforge import Task


class Classification(Task):
    """One class for each image."""

    baseline_loss = "ce"
    evaluators = ("accuracy", "relation")
