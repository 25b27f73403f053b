"""`kdforge.Distiller`, against the same losses written by hand, in the loops that people use."""

import copy
import io
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils import data

import kdforge
import nets
from kdforge import UserError

LOSSES = {"ce": 0.5, "hkd": {"temperature": 2}, "hint": {"features": ["stage4"], "weight": 3}}


def batch(count=8):
    draw = torch.Generator().manual_seed(1)
    return torch.randn(count, 3, 32, 32, generator=draw), torch.randint(3, (count,), generator=draw)


def distiller_and_twin(losses=LOSSES):
    distiller = kdforge.Distiller(teacher := nets.wide(3), nets.plain(3), losses, example=batch()[0])
    return distiller, ByHand(teacher, distiller)


class ByHand(nn.Module):
    def __init__(self, teacher, distiller):
        super().__init__()
        self.student, self.teacher = copy.deepcopy(distiller.student), [teacher]
        self.predictor = copy.deepcopy(next(iter(distiller.objective.learned.values())).predictors[0])

    def forward(self, images, labels):
        with torch.no_grad():
            taught = self.teacher[0][12:](wanted := self.teacher[0][:12](images))
        logits = self.student[12:](maps := self.student[:12](images))
        hkd = 4 * F.kl_div((logits / 2).log_softmax(1), (taught / 2).softmax(1), reduction="batchmean")
        hint = F.mse_loss(self.predictor(maps), F.batch_norm(wanted, None, None, training=True))
        return 0.5 * F.cross_entropy(logits, labels) + hkd + 3 * hint


def trained(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for images, labels in batches:
        losses.append(model(images, labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def assert_same_student(first, second):
    torch.testing.assert_close(first.student.state_dict(), second.student.state_dict(), atol=1e-5, rtol=1e-4)


def test_in_a_plain_loop_it_is_the_same_losses_by_hand():
    distiller, twin = distiller_and_twin()
    assert [each.shape for each in distiller.parameters()] == [each.shape for each in twin.parameters()]
    losses = trained(distiller, [batch()] * 3)
    torch.testing.assert_close(losses, trained(twin, [batch()] * 3))
    assert_same_student(distiller, twin)
    assert list(distiller.terms) == list(LOSSES)
    torch.testing.assert_close(torch.stack(list(distiller.terms.values())) @ distiller.weights, losses[-1])


def test_the_teacher_is_frozen_follows_to_and_is_not_saved_and_the_student_is_left_clean():
    teacher, student = nets.noisy(3), nets.noisy(3)
    student[1].eval()
    before = copy.deepcopy((teacher.state_dict(), student.state_dict()))
    distiller = kdforge.Distiller(teacher, student, ["ce", "rkd_distance", "attention"], example=batch()[0])
    torch.testing.assert_close((teacher.state_dict(), student.state_dict()), before)
    assert (student.training, student[1].training, student[0].weight.grad) == (True, False, None)
    assert distiller.weights[0] == 1
    assert (distiller.weights[1:] > 0).all()
    teacher.train()
    trained(distiller.train(), [batch()])
    torch.testing.assert_close(teacher.state_dict(), before[0])
    assert {key.partition(".")[0] for key in distiller.state_dict()} == {"student", "weights"}
    assert distiller.double()(batch()[0].double(), batch()[1]).isfinite()
    torch.save(student, pickled := io.BytesIO())
    assert b"kdforge" not in pickled.getvalue()


def test_under_autocast_the_losses_are_in_float32():
    distiller, twin = distiller_and_twin()
    with torch.autocast("cpu", torch.bfloat16):
        loss = distiller(*batch())
    assert loss.dtype == torch.float32
    assert loss != twin(*batch())
    torch.testing.assert_close(loss, twin(*batch()), rtol=0.03, atol=0)


def test_compiled_it_gives_the_same_and_compiles_once():
    distiller, twin = distiller_and_twin()
    with warnings.catch_warnings(action="ignore"):
        compiled = torch.compile(distiller, backend="eager")
        first = trained(compiled, [batch()] * 2)
        with torch.compiler.set_stance("fail_on_recompile"):
            losses = torch.cat([first, trained(compiled, [batch()] * 2)])
    torch.testing.assert_close(losses, trained(twin, [batch()] * 4))
    assert distiller.terms["hint"] > 0


def test_under_ddp_two_processes_learn_what_one_does():
    losses = {"ce": 1, "hkd": 1, "feature": 1}
    Path("ddp.py").write_text(
        f"import os, sys, torch, kdforge\nsys.path.append({str(Path(__file__).parent)!r})\nimport nets\n"
        "rank, (images, labels) = int(sys.argv[1]), torch.load('batch.pt')\n"
        "torch.distributed.init_process_group('gloo', f'file://{os.getcwd()}/meeting', rank=rank, world_size=2)\n"
        "torch.manual_seed(0)\n"
        f"distiller = kdforge.Distiller(nets.wide(3), nets.plain(3), {losses}, example=images)\n"
        "model = torch.nn.parallel.DistributedDataParallel(distiller)\n"
        "optimizer = torch.optim.SGD(distiller.parameters(), 0.05)\n"
        "for _ in range(2):\n"
        "    optimizer.zero_grad()\n"
        "    model(images[rank::2], labels[rank::2]).backward()\n"
        "    optimizer.step()\n"
        "torch.save(distiller.state_dict(), f'{rank}.pt')\n"
        "torch.distributed.destroy_process_group()\n"
    )
    torch.save(batch(), "batch.pt")
    processes = [subprocess.Popen([sys.executable, "ddp.py", str(rank)]) for rank in range(2)]
    torch.manual_seed(0)
    trained(alone := kdforge.Distiller(nets.wide(3), nets.plain(3), losses, example=batch()[0]), [batch()] * 2)
    assert [process.wait(120) for process in processes] == [0, 0]
    torch.testing.assert_close(torch.load("1.pt"), alone.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_in_lightning():
    import lightning

    class Lesson(lightning.LightningModule):
        def __init__(self, distiller):
            super().__init__()
            self.distiller = distiller

        def training_step(self, batch):
            loss = self.distiller(*batch)
            self.log_dict(self.distiller.terms)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    (distiller, twin), batches = distiller_and_twin(), data.DataLoader(data.TensorDataset(*batch(24)), 8)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(Lesson(distiller), batches)
    last = trained(twin, batches)[-1]
    assert_same_student(distiller, twin)
    torch.testing.assert_close(
        torch.stack([trainer.callback_metrics[name] for name in LOSSES]) @ distiller.weights, last
    )


@pytest.mark.filterwarnings("ignore")
def test_in_the_transformers_trainer_with_accumulation():
    from kdforge.runtime.isolation import caller_left_alone

    def bert(layers):
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": layers}
        config = transformers.BertConfig(vocab_size=9, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        return transformers.BertForSequenceClassification(config)

    tokens = {"input_ids": torch.randint(9, (8, 5)), "attention_mask": torch.ones(8, 5, dtype=torch.long)}
    labels, teacher, student = torch.randint(2, (8,)), bert(2), bert(1)
    twin = copy.deepcopy(student)
    distiller = kdforge.Distiller(teacher, student, {"ce": 1, "hkd": {"temperature": 1}}, example=tokens)
    rows = [{"labels": label, **{key: part[row] for key, part in tokens.items()}} for row, label in enumerate(labels)]
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 1, "max_grad_norm": 0}
    settings |= {"optim": "sgd", "learning_rate": 0.5, "remove_unused_columns": False, "use_cpu": True}
    with caller_left_alone():
        trainer = transformers.Trainer(distiller, transformers.TrainingArguments("out", **settings), train_dataset=rows)
        reported = trainer.train().training_loss
        predicted = trainer.predict(rows).predictions
    logits, taught = twin(**tokens).logits, teacher(**tokens).logits
    loss = F.cross_entropy(logits, labels) + F.kl_div(logits.log_softmax(1), taught.softmax(1), reduction="batchmean")
    loss.backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    assert reported == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(student.state_dict(), twin.state_dict())
    torch.testing.assert_close(torch.tensor(predicted), twin(**tokens).logits)


def test_it_takes_other_labels_and_other_outputs():
    images, labels = batch()
    soft = kdforge.Distiller(nets.wide(3), student := nets.plain(3), "ce", example=images)
    torch.testing.assert_close(soft(images, F.one_hot(labels, 3).float()), F.cross_entropy(student(images), labels))
    models = nn.Sequential(nets.wide(3), nn.Softmax(1)), student
    torch.testing.assert_close(
        *(kdforge.Distiller(each, student, "hkd", example=images)(images) for each in (models[0], models[0][0]))
    )
    teacher, student = nets.doubler(), nets.doubler()
    dense = kdforge.Distiller(teacher, student, "l1_teacher", example=images)
    torch.testing.assert_close(dense(images), F.l1_loss(student(images), teacher(images)))


def test_a_mistake_is_named():
    images, _ = batch()
    with pytest.raises(UserError, match=r"loss\.hkd: .*student\.logits is \(3,\), teacher\.logits is \(5,\)"):
        kdforge.Distiller(nets.wide(5), nets.plain(3), example=images)
    with pytest.raises(UserError, match="shares parameters"):
        kdforge.Distiller(model := nets.plain(3), model, example=images)
    with pytest.raises(UserError, match="ce needs labels"):
        kdforge.Distiller(nets.wide(3), nets.plain(3), example=images)(images)
