"""Tiny candidates, as a plugin would offer them."""

from pathlib import Path

from kdforge import Candidate, hookimpl

NETS = str(Path(__file__).with_name("nets.py"))


def model(role, factory, size=32, name="", **options):
    table = {"use": "custom", "file": NETS, "factory": factory, "size": size, **options}
    return Candidate(role, name or factory, table, f"{size} px", size**2)


def tiny(context):
    tables = {"augment": {"views": 2}, "train": {"epochs": 12, "batch_size": 16, "lr": 5e-3, "precision": "fp32"}}
    return [
        model("teacher", "blind"),
        model("teacher", "wide"),
        *(model("student", name) for name in ("blind", "plain", "wide")),
        *(model("student", "plain", size, "sized") for size in (32, 2048)),
        Candidate("method", "odds", tables | {"loss": {"ce": {}, "hkd": {}}}),
        Candidate("method", "tokens", tables | {"loss": {"temporal_relation": {"features": ["absent"]}}}),
    ]


@hookimpl
def kdforge_candidates():
    return {"tiny": tiny}
