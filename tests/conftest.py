import os
import tempfile

# Before anything imports the hub's client: no network, and none of this machine's downloads.
HUB_HOME = tempfile.TemporaryDirectory()
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=HUB_HOME.name, HF_HUB_CACHE=HUB_HOME.name)
os.environ["XDG_STATE_HOME"] = HUB_HOME.name  # which files count as the user's own
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in two processes, whose threads would fight

import pytest
import torch
from hypothesis import settings

from helpers import write_folders

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("gpu")) and torch.cuda.device_count() < (mark.args or [1])[0]:
            item.add_marker(pytest.mark.skip(reason="needs more GPUs than this machine has"))


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("KDFORGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Three classes that colour tells apart: 16 labelled images of each, 12 unlabelled ones, and 23 for validation."""
    root = tmp_path_factory.mktemp("images")
    write_folders(root / "train", {"blue": 16, "green": 16, "red": 16, "unlabelled": 12}, seed=0)
    write_folders(root / "val", {"blue": 8, "green": 8, "red": 7}, seed=1)
    return root
