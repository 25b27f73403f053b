"""An example kdforge plugin."""

from kdforge import hookimpl


@hookimpl
def kdforge_losses() -> dict[str, str]:
    # Named by their import paths, so that `kdforge list-plugins` doesn't have to import torch.
    return {
        "logit_mse": "kdforge_example.losses:logit_mse",
        "projected_cosine": "kdforge_example.losses:ProjectedCosine",
    }
