"""Scores sentence encoders with sentence-transformers alone, and runs the other tools' distillation beside kdforge's.

python benchmarks/embedding.py CORPUS.txt PAIRS.csv WORK score runs/small/student ...
python benchmarks/embedding.py CORPUS.txt PAIRS.csv WORK sentence-transformers [--epochs 1]
python benchmarks/embedding.py CORPUS.txt PAIRS.csv WORK model2vec

The teacher's vectors of the corpus are kept in the folder WORK, with the time that they took. For model2vec, install
`model2vec` and `skeletoken`: its `distill` extra asks for an older transformers than kdforge does.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas
import torch
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer


class Judge:
    def __init__(self, teacher, corpus, pairs, work):
        self.teacher, self.pairs = SentenceTransformer(teacher), pandas.read_csv(pairs)
        self.queries = list(dict.fromkeys([*self.pairs.sentence1, *self.pairs.sentence2]))
        self.corpus = sorted(set(map(str.strip, corpus.read_text().splitlines())) - {"", *self.queries})
        if not (work / "teacher.json").exists():
            started = time.monotonic()
            np.save(work / "teacher.npy", self.teacher.encode(self.corpus, batch_size=64))
            (work / "teacher.json").write_text(json.dumps(time.monotonic() - started))
        self.index, self.teacher_seconds = (
            np.load(work / "teacher.npy"),
            json.loads((work / "teacher.json").read_text()),
        )
        self.spearman, self.nearest, self.speed = self.measured(self.teacher)
        print(f"teacher: Spearman {100 * self.spearman:.2f}, {self.speed:,.0f} texts/s, {self.teacher_seconds:.0f} s")

    def measured(self, model):
        model.encode(self.queries[:64])
        started = time.perf_counter()
        vectors = model.encode(self.queries, batch_size=64, normalize_embeddings=True)
        speed, by_text = len(vectors) / (time.perf_counter() - started), dict(zip(self.queries, vectors, strict=True))
        cosines = [by_text[a] @ by_text[b] for a, b in zip(self.pairs.sentence1, self.pairs.sentence2, strict=True)]
        in_space = vectors.shape[1] == self.index.shape[1]
        nearest = torch.tensor(vectors @ self.index.T).topk(10).indices if in_space else None
        return spearmanr(cosines, self.pairs.score).statistic, nearest, speed

    def show(self, name, model):
        spearman, nearest, speed = self.measured(model)
        found = 0 if nearest is None else (nearest[:, :, None] == self.nearest[:, None]).any(2).float().mean()
        print(
            f"{name}: Spearman {100 * spearman:.2f} ({spearman / self.spearman:.2%} of the teacher's), "
            f"{found:.1%} of its top 10, {speed / self.speed:.1f} times its speed",
            flush=True,
        )


def by_sentence_transformers(judge, teacher, work, epochs):
    """With the settings of that library's example of layer reduction. Scoring doesn't count towards its time."""
    from datasets import Dataset
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import MSELoss
    from transformers import TrainerCallback

    student = SentenceTransformer(teacher)
    bert = student[0].model
    bert.encoder.layer = torch.nn.ModuleList(bert.encoder.layer[number] for number in (3, 7, 11))
    bert.config.num_hidden_layers = 3

    class Scoring(TrainerCallback):
        started = time.monotonic() - judge.teacher_seconds

        def on_step_end(self, args, state, control, **_):
            if state.global_step % -(-state.max_steps // 3) == 0 or state.global_step == state.max_steps:
                paused = time.monotonic()
                judge.show(f"sentence-transformers after {paused - self.started:.0f} s", student)
                student.train()
                self.started += time.monotonic() - paused

    settings = {
        "num_train_epochs": epochs,
        "per_device_train_batch_size": 64,
        "learning_rate": 1e-4,
        "warmup_steps": 0.1,
    }
    arguments = SentenceTransformerTrainingArguments(
        work, **settings, save_strategy="no", disable_tqdm=True, report_to=[]
    )
    texts = Dataset.from_dict({"sentence": judge.corpus, "label": judge.index})
    SentenceTransformerTrainer(student, arguments, texts, loss=MSELoss(student), callbacks=[Scoring()]).train()


def by_model2vec(judge, teacher, work):
    from model2vec.distill import distill

    for width in (256, 384):
        started = time.monotonic()
        distill(teacher, pca_dims=width).save_pretrained(work / "model2vec")
        judge.show(
            f"model2vec, {width} wide, {time.monotonic() - started:.0f} s", SentenceTransformer(str(work / "model2vec"))
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("corpus", "pairs", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("job", choices=["score", "sentence-transformers", "model2vec"])
    parser.add_argument("students", nargs="*")
    parser.add_argument("--teacher", default="sentence-transformers/all-MiniLM-L12-v2")
    parser.add_argument("--epochs", type=int, default=1)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    judge = Judge(given.teacher, given.corpus, given.pairs, given.work)
    for folder in given.students:
        judge.show(folder, SentenceTransformer(folder))
    if given.job == "sentence-transformers":
        by_sentence_transformers(judge, given.teacher, given.work, given.epochs)
    if given.job == "model2vec":
        by_model2vec(judge, given.teacher, given.work)
