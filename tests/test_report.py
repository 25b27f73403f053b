"""Reports in a real browser, and trackers."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kdforge
from helpers import custom, log, picture, recipe, supervised, write_folders
from kdforge.engine.step import Step
from kdforge.runtime.errors import Interrupted

MARKUP = "<img src=x onerror=document.title=1>$a^$&amp;"


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in ("--headless", "--disable-gpu", "--window-size=1100,900", *quiet, *as_root):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def opened(browser, folder):
    """The page's text, once it is known to be whole, to need nothing else, and to fit the window."""
    alone = shutil.copy(Path(folder, "report.html"), "alone.html")
    browser.get(Path(alone).absolute().as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script(
        """return [
            performance.getEntriesByType("resource").length,
            [...document.images].filter(image => !image.src.startsWith("data:") || !image.naturalWidth).length,
            document.documentElement.scrollWidth > window.innerWidth,
        ]"""
    ) == [0, 0, False]
    return browser.find_element("tag name", "body").text


def test_a_runs_report_has_every_panel_and_names_stay_text(browser, tmp_path):
    for split in ("train", "val"):
        write_folders(tmp_path / "data" / split, {"red": 12, MARKUP: 12})
    losses = {"ce": {}, MARKUP: {"use": "hkd"}}
    result = kdforge.run(recipe(tmp_path / "data", loss=losses, report=True, train={"lr": 1e-6}))
    text = opened(browser, result.folder)
    assert text.splitlines()[1].startswith(f"The student's top1 is {100 * result.metrics['student.top1']:.1f}")
    assert [heading.text for heading in browser.find_elements("tag name", "h2")] == [
        "Size and speed",
        "Curves",
        "Distances",
        "Embeddings in two dimensions",
        "Results by class",
        "Worst confusions",
        "Where the student and the teacher disagree",
        "Metrics",
        "Recipe",
    ]
    assert all(part in text for part in (f"loss.{MARKUP}", f"{MARKUP} 12 ", f"val_{MARKUP}_"))


def test_a_thousand_classes_stay_small_and_folded(browser, tmp_path):
    random = np.random.default_rng(0)
    for folder in (tmp_path / "data" / split / f"class {n}" for split in ("train", "val") for n in range(1000)):
        folder.mkdir(parents=True)
        picture("", random).save(folder / "a.png")
    tables = recipe(tmp_path / "data", report=True, train={"epochs": 1, "batch_size": 250}, loss={"rkd_distance": {}})
    result = kdforge.run(tables, set={"teacher.adapt": "none", "teacher.allow_chance": True})
    assert (result.folder / "report.html").stat().st_size < 5e6
    assert "The other 980" in opened(browser, result.folder)
    assert browser.execute_script("return document.body.scrollHeight") < 7000


def test_a_comparisons_report_opens_with_its_verdict(browser, images):
    result = kdforge.compare(recipe(images, report=True, train={"epochs": 1}), seeds=1)
    assert opened(browser, result.folder).splitlines()[1] == result.record["verdict"].replace("`", "")  # set as code


def test_a_report_needs_no_teacher_and_no_labels(images):
    assert "With no teacher" in (kdforge.run(supervised(images, report=True)).folder / "report.html").read_text()
    tables = recipe(images / "train/unlabelled", loss={"hkd": {}}, teacher=custom("Tutorial"), report=True)
    result = kdforge.run(tables, set={"data.holdout": 0.4})
    assert "nothing to score" in (result.folder / "report.html").read_text()


def test_tensorboard_gets_each_term_once_across_a_crash(images, monkeypatch):
    tables, step = recipe(images, trackers=["tensorboard"], train={"log_every": 1}), Step.__call__

    def crashing(self, batch, number, *others):
        if number == 6:
            raise Interrupted
        return step(self, batch, number, *others)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Step, "__call__", crashing)
        kdforge.run(tables, out="run")
    kdforge.resume("run")
    events = EventAccumulator("run/tensorboard").Reload()
    for name in ("loss.ce", "loss.rkd_angle", "student.top1"):
        logged = [(row["step"], pytest.approx(row[name])) for row in log("run") if name in row]
        assert [(event.step, event.value) for event in events.Scalars(name.replace(".", "/"))] == logged


def test_nothing_is_tracked_unless_asked_and_a_missing_tracker_is_a_mistake(images):
    assert not list(kdforge.run(supervised(images)).folder.rglob("*tfevents*"))
    for name, words in (("tensorbord", 'Did you mean "tensorboard"'), ("swanlab", "not installed")):
        with pytest.raises(kdforge.UserError, match=words):
            kdforge.run(supervised(images, trackers=[name]))


def test_a_report_names_no_folder_and_says_that_it_holds_images(images, tmp_path):
    tables = recipe(images, report=True, train={"epochs": 1, "lr": 1e-6})
    shown, hidden = (
        (kdforge.run(tables, set={"report_samples": on}).folder / "report.html").read_text() for on in (True, False)
    )
    assert shown.index("This page holds some of the data's images") < shown.index("<section")
    assert "image/jpeg" in shown
    assert not any(part in hidden for part in ("image/jpeg", "This page holds", "val_red"))
    assert f"path = &#34;{images.name}&#34;" in shown
    assert not any(str(folder) in shown for folder in (images.parent, tmp_path, Path(__file__).parent))
