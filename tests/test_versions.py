"""What is stored is found by version constants. If a test here fails, raise its constant and record the new figures."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from helpers import custom, job_of, recipe
from kdforge import Console
from kdforge_plugins.classify import probe
from kdforge_plugins.text import split as text
from kdforge_plugins.vision.clips import dataset as clips
from kdforge_plugins.vision.clips.sources import Frames
from kdforge_plugins.vision.images import decode, split, store
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.likeness import likeness
from kdforge_plugins.vision.images.sizing import ForEvaluation, ForViews
from kdforge_plugins.vision.images.sources import Pixels
from kdforge_plugins.vision.models.image_model import ImageModel
from kdforge_plugins.vision.super_resolution import tiles
from kdforge_plugins.vision.super_resolution.pixels import EnlargerSpec

ROWS = np.arange(3)


def scene(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)).resize((280, 200))


def decoded(_):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    scene().save(file, "JPEG", exif=exif)
    clear, deep = scene(1), Image.fromarray(np.asarray(scene(2))[..., 0].astype(np.uint16) * 16)
    clear.putalpha(scene(3).convert("L"))
    images = [decode.decode(file, 50), decode.upright_rgb(clear), decode.upright_rgb(deep)]
    return [*images, list(likeness([scene()])[8:])]


def views(_):
    sources = [Pixels(np.asarray(scene(seed)), "") for seed in ROWS]
    specs = [ImageSpec(size=(24, 32), fit=fit, crop_pct=0.9) for fit in ("crop", "pad", "squash")]
    augments = [None, Augment(), Augment(crop="padded", jitter=0.3, erase=0.5), Augment(mixup=1, cutmix=1)]
    augments += [Augment(policy=policy) for policy in ("randaugment", "trivialaugment", "augmix")]
    splits = (split.ImageSplit(sources, ROWS, augment=each) for each in augments)
    return [batch for each in splits for batch in each.inputs(ROWS, 1, specs)]


def views_by_content(_):
    sources = [Pixels(np.asarray(scene(seed)), "") for seed in ROWS]
    keys = np.frombuffer(np.random.default_rng(0).bytes(48), "S16")
    made = split.ImageSplit(sources, ROWS, augment=Augment(mixup=1, cutmix=1), keys=keys)
    return [made.inputs(ROWS, view, [ImageSpec(size=(24, 32))])[0] for view in range(3)]


def kept_pixels(_):
    return [sizing(scene()) for sizing in (ForViews(70), ForViews(190), ForEvaluation(ImageSpec(size=(24, 32))))]


def frames(folder):
    for number in range(7):
        scene(number).save(folder / f"{number}.png")
    clip = clips.ClipSplit([Frames(str(folder))], ROWS[:1], augment=Augment(), frames=3)
    return clip.inputs(ROWS[:1], 1, [ImageSpec(size=(16, 16))])


def cut_tiles(_):
    sources = [Pixels(np.asarray(scene()), "")]
    made = tiles.Tiles(sources, "", tiles.cut(sources, 3, 36, 0, Console(quiet=True)), 2, 24)
    return [*made.inputs(ROWS, 1, [EnlargerSpec(scale=2)]), 255 * made.truth(ROWS, 1)]


def tokens(_):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    spec = text.TextSpec(tokenizer=tokenizer.backend_tokenizer.to_str(), max_length=8, pad_id=0, segments=True)
    texts = [text.Text("", ("a b c d e f g h", "h g"))] * 3
    (batch,) = text.TextSplit(texts, ROWS, augment=text.TextAugment(span=0.5, drop=0.2)).inputs(ROWS, 1, [spec])
    return [100 * part for part in batch.values()]


def fitted(_):
    labels = torch.arange(60) % 3
    points = torch.tensor(np.random.default_rng(0).normal(size=(60, 5))).float() + torch.eye(5)[labels]
    return [100 * part for part in probe.fit_probe(points, labels, 3).values()]


def model_outputs(folder):
    for seed in range(4):
        (folder / "data" / str(seed % 2)).mkdir(parents=True, exist_ok=True)
        scene(seed).save(folder / "data" / str(seed % 2) / f"{seed}.png")
    model = job_of(recipe(folder / "data", teacher=custom("wide", 32, adapt="probe"))).teacher.models[0].model
    for number, parameter in enumerate(model.parameters()):
        parameter.copy_(torch.tensor(np.random.default_rng(number).normal(0, 0.2, parameter.shape)))
    keys = ["logits", "embedding", "features.stage2", "features.stage_means"]
    outputs = model(torch.tensor(np.asarray(scene().resize((32, 32))))[None], keys)
    return [100 * outputs.get(key) for key in keys]


RECORDED = {
    decoded: (decode.VERSION, 2, [28.2, 143.3, 47.6]),
    views: (split.VERSION, 2, [21.4, 41.9, 89.9]),
    views_by_content: (split.VERSION, 2, [90.6, -5.9, -36.6]),
    kept_pixels: (store.VERSION, 1, [13.8, -23.5, 168.8]),
    frames: (clips.VERSION, 2, [-199.9, 106.0, 146.9]),
    cut_tiles: (tiles.VERSION, 1, [41.1, 21.4, 112.9]),
    tokens: (text.VERSION, 1, [17.1, 409.4, -563.0]),
    fitted: (probe.VERSION, 2, [17.0, 10.2, 17.6]),
    model_outputs: (ImageModel.version, 1, [202.7, -147.5, 11.1]),
}


@pytest.mark.parametrize("make", RECORDED, ids=lambda make: make.__name__)
def test_what_is_stored_changes_only_with_its_version(make, tmp_path):
    """Random projections in units of one level, so that a library's rounding passes and any real change doesn't."""
    values = np.concatenate([np.asarray(part, float).ravel() for part in make(tmp_path)])
    directions = np.random.default_rng(0).normal(size=(3, len(values))) / len(values) ** 0.5
    version, recorded_version, recorded = RECORDED[make]
    assert (version, (directions @ values).round(1).tolist()) == (recorded_version, pytest.approx(recorded, abs=0.5))
