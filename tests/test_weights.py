"""Weights that kdforge sets, and terms that it drops."""

from pathlib import Path

import pytest

import kdforge
from helpers import custom, distance, log, recipe, saved, stop_at, supervised, write_folders
from kdforge import UserError
from kdforge.cli import main
from kdforge.recipe.load import load_recipe

AUTO, OPTIONAL = {"weight": "auto"}, {"weight": {"up_to": 5}}
SCALED = """
from kdforge import declare, hookimpl

@declare(weight="auto")
def scaled(student, teacher, targets, *, scale: float = 1.0):
    return scale * (student.logits - teacher.logits).square().mean()

@hookimpl
def kdforge_losses():
    return {"scaled": scaled}
"""


def scaled_by(images, scale, **changes):
    Path("scaled.py").write_text(SCALED)
    return recipe(images, plugins=["scaled.py"], loss={"ce": {}, "scaled": {"scale": scale}}, **changes)


def useless_teacher(images, losses):
    """Its embedding is the same for every image."""
    teacher = custom("blind", allow_chance=True, audition=30)
    return recipe(images, teacher=teacher, loss={"ce": {"label_smoothing": 0.1}} | losses, train={"epochs": 10})


def test_a_losss_own_scale_makes_no_difference_to_what_is_learned(images):
    small, large = (kdforge.run(scaled_by(images, scale, train={"epochs": 3})) for scale in (2**-20, 2**20))
    assert distance(small.folder, large.folder) < 1e-6
    assert small.record["weights"]["scaled"] == pytest.approx(2**40 * large.record["weights"]["scaled"])
    assert len({row["weight.scaled"] for row in log(small.folder) if "lr" in row}) == 2  # from steps 0 and 8


def test_an_automatic_term_has_a_tenth_of_the_others_gradient(images, capsys):
    assert main(["check", saved(scaled_by(images, 1e4))]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("scaled"))
    assert "(auto)" in row
    assert "9.1%" in row


def test_measuring_leaves_no_trace_and_the_first_term_sets_the_scale(images):
    tables = recipe(images, student=custom("noisy"), train={"max_steps": 7})
    measured = kdforge.run(tables | {"loss": {"ce": AUTO, "crd": AUTO | {"negatives": 8}}})
    found = measured.record["weights"]
    given = {"ce": {"weight": 1}, "crd": {"weight": found["crd"], "negatives": 8}}
    assert found["ce"] == 1
    assert distance(measured.folder, kdforge.run(tables | {"loss": given}).folder) == 0


def test_a_resumed_run_keeps_its_weights(images):
    tables = scaled_by(images, 1, train={"epochs": 3})
    for step in (3, 10):
        stop_at(step, tables)
    assert distance(kdforge.resume("out").folder, kdforge.run(tables).folder) == 0


@pytest.mark.parametrize("weight", ["Auto", {"up_to": -1}, {"up_to": 1, "most": 2}])
def test_a_weight_that_is_none_of_the_kinds_is_named(images, weight):
    with pytest.raises(UserError, match=r"loss\.hkd\.weight"):
        load_recipe(recipe(images, loss={"hkd": {"weight": weight}}))


def test_under_a_useless_teacher_the_run_is_that_of_the_student_alone(images, capsys):
    tables = useless_teacher(images, {"hkd": OPTIONAL, "rkd_distance": AUTO})
    stop_at(35, tables)  # past the length of a trial
    capsys.readouterr()
    result = kdforge.resume("out")
    said = capsys.readouterr()
    assert result.record["audition"]["dropped"] == ["hkd", "rkd_distance"]
    assert "drops hkd, rkd_distance" in said.out
    assert "Trying" not in said.err
    train = {"epochs": 14, "max_steps": 40}
    alone = supervised(images, augment=None, loss={"ce": {"label_smoothing": 0.1}}, train=train)
    assert result.record["steps"] == 40
    assert distance("out", kdforge.run(alone).folder) == 0


def test_numbers_are_obeyed_beside_a_term_that_is_dropped(images):
    result = kdforge.run(useless_teacher(images, {"hkd": OPTIONAL, "rkd_distance": {"weight": 3}}))
    assert result.record["audition"]["dropped"] == ["hkd"]
    assert {key for key in log(result.folder)[0] if key.startswith("loss.")} == {"loss.ce", "loss.rkd_distance"}


def test_a_teacher_that_is_ahead_keeps_its_terms_at_their_full_weights(images):
    tables = recipe(images, student=custom("blind"), train={"lr": 1e-30})
    optional = kdforge.run(tables | {"loss": {"ce": {}, "hkd": OPTIONAL}}, set={"teacher.audition": 1})
    assert "is ahead" in optional.record["audition"]["finding"]
    assert log(optional.folder) == log(kdforge.run(tables | {"loss": {"ce": {}, "hkd": {"weight": 5}}}).folder)


def test_a_teacher_that_is_not_measurably_behind_is_kept(images):
    """Both get the easy withheld samples right, which says nothing of harder ones."""
    tables = recipe(images, train={"epochs": 10}, loss={"ce": {}, "hkd": OPTIONAL})
    result = kdforge.run(tables, set={"teacher.audition": 30})
    assert result.record["audition"]["teacher"] <= result.record["audition"]["student"]
    assert "dropped" not in result.record["audition"]
    assert "loss.hkd" in log(result.folder)[0]


def test_a_student_is_judged_by_its_features_and_not_by_an_untrained_head(images):
    result = kdforge.run(recipe(images, loss={"ce": {}, "hkd": OPTIONAL}), set={"teacher.audition": 1})
    assert result.record["audition"]["student"] > 0.75


def test_an_audition_that_chooses_scores_samples_that_neither_model_has_learned(tmp_path):
    """Each class has one image, so a withheld one can be right only by a leak."""
    for split in ("train", "val"):
        write_folders(tmp_path / "singles" / split, {f"class{number}": 1 for number in range(10)})
    tables = recipe(tmp_path / "singles", augment={"views": 1, "crop": "none", "flip": False}, train={"epochs": 30})
    record = kdforge.run(tables | {"loss": {"ce": {}, "hkd": OPTIONAL}}, set={"teacher.audition": 30}).record
    assert (record["audition"]["student"], record["audition"]["teacher"]) == (0, 0)
