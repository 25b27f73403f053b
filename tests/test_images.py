"""Decoding, and the rule of views."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from accelerate.utils import send_to_device
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from torchvision.transforms import v2

import kdforge
from helpers import output, supervised
from kdforge_plugins.vision.images import effects, resampling
from kdforge_plugins.vision.images.augment import Augment, draw_view
from kdforge_plugins.vision.images.decode import BadImage, decode
from kdforge_plugins.vision.images.geometry import ViewGeometry
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.sources import File, Pixels
from kdforge_plugins.vision.images.split import ImageSplit

GREY = np.random.default_rng(0).integers(0, 256, (12, 17), np.uint8)
ROWS = np.arange(8)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[(mode, "PNG") for mode in ("L", "LA", "P", "RGB", "RGBA", "I;16")],
        *[(mode, "TIFF") for mode in ("L", "RGBA", "CMYK", "I;16", "I;16B", "I")],
        *[("RGB", "BMP"), ("P", "BMP"), ("L", "GIF"), ("RGB", "WEBP"), ("RGBA", "WEBP")],
    ],
)
def test_every_lossless_encoding_gives_the_same_pixels(mode, kind):
    deep = {"I;16": "<u2", "I;16B": ">u2", "I": "<i4"}
    if mode in deep:
        image = Image.frombytes(mode, GREY.shape[::-1], (GREY.astype(int) * 257).astype(deep[mode]).tobytes())
    else:
        image = Image.fromarray(GREY).convert(mode)
    assert np.array_equal(decode(encoded(image, kind, lossless=True)), np.dstack([GREY] * 3))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_rotation_is_applied_once(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encoded(
        Image.fromarray(np.rot90(GREY)), kind, exif=exif, lossless=True, **({"quality": 100} if kind == "JPEG" else {})
    )
    assert np.abs(np.asarray(decode(file))[..., 0].astype(int) - GREY).max() <= 2 * (kind == "JPEG")


def test_transparency_is_white_and_cmyk_jpegs_keep_their_colour():
    assert decode(encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG")).getpixel((0, 0)) == (255, 255, 255)
    red = Image.new("RGB", (8, 8), (200, 30, 30)).convert("CMYK")
    assert decode(encoded(red, "JPEG")).getpixel((0, 0)) == pytest.approx((200, 30, 30), abs=2)


def test_what_cannot_be_decoded_says_why():
    whole = encoded(Image.fromarray(GREY), "PNG").read()
    header = b"IHDR" + struct.pack(">II", 30000, 30000) + whole[24:29]
    huge = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    floats = encoded(Image.fromarray(GREY.astype(np.float32)), "TIFF").read()
    for content, why in [(b"", "not a readable"), (whole[:90], "damaged"), (huge, "500,000,000"), (floats, "floating")]:
        with pytest.raises(BadImage, match=why):
            decode(io.BytesIO(content))


def smooth(seed, width=60, height=40):
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def split_of(augment, labels=(0, 1, 2, 0, -1, -1, -1, 1), seed=0):
    sources = [Pixels(np.asarray(smooth(n)), str(n)) for n in range(len(labels))]
    return ImageSplit(sources, np.array(labels), "contents", augment, seed)


AUGMENTS = st.builds(
    Augment,
    crop=st.sampled_from(["resized", "padded", "none"]),
    vertical_flip=st.booleans(),
    jitter=st.sampled_from([0.0, 0.4]),
    policy=st.sampled_from(["none", "randaugment", "trivialaugment", "augmix"]),
    erase=st.sampled_from([0.0, 1.0]),
    mixup=st.sampled_from([0.0, 0.01, 1.0]),
    cutmix=st.sampled_from([0.0, 0.01, 1.0]),
)
FITS = st.sampled_from(["crop", "pad", "squash"])


@given(AUGMENTS, FITS, st.integers(0, 9), st.permutations(ROWS.tolist()))
def test_a_view_depends_on_its_row_and_number_alone(augment, fit, view, order):
    spec, other = ImageSpec(size=(16, 16), fit=fit), ImageSpec(size=(9, 9), fit=fit, mean=(0.5,), std=(0.5,))
    (whole,) = split_of(augment).inputs(ROWS, view, [spec])
    torch.rand(1)
    before, rows = torch.get_rng_state(), np.array(order[:3])
    grey, part = split_of(augment).inputs(rows, view, [other, spec])
    assert torch.equal(part, whole[rows])
    assert grey.shape == (3, 9, 9, 1)
    assert torch.equal(torch.get_rng_state(), before)


@given(AUGMENTS, FITS, st.integers(0, 9))
def test_teacher_and_student_see_the_same_thing_at_their_own_sizes(augment, fit, view):
    specs = [ImageSpec(size=size, fit=fit, frame_aspect=2.0) for size in ((32, 64), (96, 96))]
    small, large = (
        torch.nn.functional.adaptive_avg_pool2d(batch.permute(0, 3, 1, 2).float(), 4)
        for batch in split_of(augment).inputs(ROWS, view, specs)
    )
    assert (small - large).abs().mean() < 4  # of 255; unrelated views differ by about 40


@pytest.mark.parametrize(
    "change",
    [
        {"crop": "resized"},
        {"crop": "padded"},
        {"flip": True},
        {"vertical_flip": True},
        {"jitter": 0.4},
        {"erase": 0.5},
        {"mixup": 1.0},
        {"cutmix": 1.0},
        *({"policy": name} for name in ("randaugment", "trivialaugment", "augmix")),
    ],
    ids=str,
)
def test_each_augmentation_varies_by_view_and_seed_and_is_in_the_fingerprint(change):
    still, specs = {"crop": "none", "flip": False}, [ImageSpec(size=(16, 16))]
    plain, changed, reseeded = (
        split_of(Augment(**still)),
        *(split_of(Augment(**still | change), seed=n) for n in (0, 1)),
    )
    assert torch.equal(*(plain.inputs(ROWS, view, specs)[0] for view in (0, 1)))
    first = changed.inputs(ROWS, 0, specs)[0]
    assert not torch.equal(first, changed.inputs(ROWS, 1, specs)[0])
    assert not torch.equal(first, reseeded.inputs(ROWS, 0, specs)[0])
    assert len({plain.fingerprint, changed.fingerprint, reseeded.fingerprint}) == 3


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixed_labels_describe_the_mixed_pixels(kind):
    labels = np.array([0, 1, 2, 3, 4, -1, -1, -1])
    shades = [Pixels(np.full((8, 8), 250 if label < 0 else 50 * label, np.uint8), "") for label in labels]
    split = ImageSplit(shades, labels, "", Augment(**{kind: 2.0}))
    for view in range(5):
        targets, (pixels,) = split.targets(ROWS, view), split.inputs(ROWS, view, [ImageSpec(size=(100, 100))])
        expected = 50 * (targets.mix * targets.labels + (1 - targets.mix) * targets.mixed_labels)
        assert torch.equal(targets.mixed_labels >= 0, targets.labelled)
        torch.testing.assert_close(
            pixels.float().mean((1, 2, 3)), expected.where(targets.labelled, 250), atol=2, rtol=0
        )


def test_views_between_the_mixed_ones_are_plain():
    plain, mixed, sometimes = (split_of(Augment(**keys)) for keys in ({}, {"mixup": 2}, {"mixup": 2, "mix_every": 2}))
    specs = [ImageSpec(size=(16, 16))]
    for view, like in enumerate([plain, mixed, plain, mixed]):
        assert torch.equal(sometimes.inputs(ROWS, view, specs)[0], like.inputs(ROWS, view, specs)[0])
        assert (sometimes.targets(ROWS, view).mix == 1).all() == (like is plain)
    assert sometimes.unmixed() is sometimes  # so that a probe shares training's stored outputs


def test_what_the_teacher_sees_of_a_jpeg_does_not_depend_on_the_student(tmp_path):
    smooth(0, 900, 600).save(tmp_path / "photo.jpg")
    split = ImageSplit([File(str(tmp_path / "photo.jpg"))], np.array([0]), "contents", Augment())
    teacher = ImageSpec(size=(48, 48))
    (alone,) = split.inputs(ROWS[:1], 0, [teacher])
    for side in (8, 48, 400):
        assert torch.equal(split.inputs(ROWS[:1], 0, [ImageSpec(size=(side, side)), teacher])[1], alone)


def by_pillow(crop, spec):
    pixels, down, across = crop if crop.is_thumbnail else crop.cut_out()
    view = np.full((*spec.size, spec.channels), spec.fill, np.uint8)
    if down.filled and across.filled:
        image = Image.fromarray(pixels[..., 0] if spec.channels == 1 else pixels)
        box = across.start, down.start, across.end, down.end
        made = np.atleast_3d(image.resize((across.filled, down.filled), spec.resample, box))
        view[down.filled_start : down.filled_end, across.filled_start : across.filled_end] = made
    return view[:: -1 if down.flip else 1, :: -1 if across.flip else 1]


@given(
    st.sampled_from(["resized", "padded", "none"]),
    FITS,
    st.sampled_from(["bilinear", "bicubic", "lanczos"]),
    st.integers(0, 9),
)
def test_both_resamplers_give_pillows_pixels(crop, fit, interpolation, seed):
    random, shared = np.random.default_rng(seed), {"fit": fit, "interpolation": interpolation, "frame_aspect": 1.5}
    pictures = [random.integers(64, 192, (*random.integers(5, 130, 2), 3), np.uint8) for _ in ROWS]  # no clipping
    for spec in (ImageSpec(size=(64, 96), **shared), ImageSpec(size=(12, 12), mean=(0.3,), **shared)):
        views = (draw_view(Augment(crop=crop, vertical_flip=True), f"{seed}/{row}") for row in ROWS)
        crops = [
            ViewGeometry.of(*pixels.shape[:2], spec, view).crop(pixels, spec)
            for pixels, view in zip(pictures, views, strict=True)
        ]
        expected = np.stack([by_pillow(each, spec) for each in crops]).astype(int)
        for made in (resampling.on_host(crops, spec), resampling.resampled(*resampling.packed(crops, spec), spec)):
            gaps = np.abs(made.numpy() - expected)
            assert gaps.max() <= 2
            assert gaps.mean() < 0.2  # where a value falls on a half, either way is right


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jitter_is_torchvisions(mode):
    augment, images = Augment(jitter=0.6), [smooth(row).convert(mode) for row in ROWS]
    views = [draw_view(augment, str(row)) for row in ROWS]
    batch = torch.tensor(np.stack([np.atleast_3d(image) for image in images]))
    effects.jitter(batch, effects.draw_jitter(augment, views))
    for made, image, view in zip(batch.int(), images, views, strict=True):
        torch.manual_seed(view.colour_seed)
        assert np.abs(made.numpy() - np.atleast_3d(v2.ColorJitter(0.6, 0.6, 0.6)(image))).max() <= 2


@given(AUGMENTS, FITS, st.sampled_from(["nearest", "bicubic"]), st.integers(0, 9))
def test_what_is_left_to_the_device_gives_the_hosts_views(augment, fit, interpolation, view):
    """On a GPU, if there is one."""
    sizes = [(60, 40), (90, 120), (2000, 70), (1, 500), (400, 300), (5, 5), (64, 64), (65, 64)]
    split = ImageSplit([Pixels(np.array(smooth(0, *size)), "") for size in sizes], ROWS % 2, "", augment)
    specs = [ImageSpec(size=(48, 56), fit=fit, interpolation=interpolation), ImageSpec(size=(20, 20), mean=(0.3,))]
    loaded = send_to_device(split.for_device(ROWS, view, specs), "cuda" if torch.cuda.is_available() else "cpu")
    for made, expected in zip(split.on_device(loaded, specs), split.inputs(ROWS, view, specs), strict=True):
        assert made.dtype == torch.uint8
        assert made.is_contiguous()
        assert (made.cpu().float() - expected).abs().mean((1, 2, 3)).max() < 1


def test_crop_pad_and_squash_for_evaluation():
    image = Image.new("RGB", (60, 20), "white")
    image.paste("black", (0, 0, 12, 20))

    def corners(fit):
        pixels = np.asarray(ImageSpec(size=(30, 30), fit=fit, mean=(0.4,) * 3).for_evaluation(image))
        return pixels[15, 1, 0], pixels[1, 15, 0]

    assert [corners(fit) for fit in ("crop", "pad", "squash")] == [(255, 255), (0, 102), (0, 255)]


def deep_png(values):
    """Pillow can't write 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return io.BytesIO(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b""))


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("kind", ["grey", "png", "tiff", "deflated tiff"])
def test_16_bit_files_use_the_bits_that_they_hold(bits, kind):
    expected = np.dstack([GREY, GREY[::-1], 255 - GREY] if kind != "grey" else [GREY] * 3)
    values, file = expected.astype(np.uint16) << bits - 8, io.BytesIO()
    if "tiff" in kind:
        tifffile.imwrite(file, values, compression="zlib" if "deflated" in kind else None)
    else:
        file = deep_png(values) if kind == "png" else encoded(Image.fromarray(values[..., 0]), "PNG")
    assert np.array_equal(decode(file, bits=bits), expected)
    assert np.array_equal(decode(file), expected)


def test_a_data_sets_range_goes_with_its_student(capsys):
    for label, base in (("dark", 0), ("light", 2000)):
        Path("data", label).mkdir(parents=True)
        for number in range(20):
            values = np.random.default_rng([base, number]).integers(base, base + 1000, (16, 16), np.uint16)
            Image.fromarray(values).save(f"data/{label}/{number}.png")
    folder = kdforge.run(supervised("data", train={"epochs": 8})).folder
    dark = Path("data/dark/0.png")
    Image.fromarray((np.asarray(Image.open(dark)) >> 4).astype(np.uint8)).save("plain.png")
    for student in (folder, kdforge.export(folder)):
        rows = kdforge.load(student).predict([dark, Image.open(dark), "plain.png"])
        assert {(row["label"], round(row["confidence"], 4)) for row in rows} == {
            ("dark", round(rows[2]["confidence"], 4))
        }
    assert json.loads(output(capsys, "eval", folder, "--data", "data", "--json"))["metrics"]["student.top1"] == 1


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
@pytest.mark.parametrize("size", [(1, 20_000), (20_000, 3)])
def test_a_thin_image_is_never_enlarged_whole(monkeypatch, fit, size):
    areas, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda self, to, *more: areas.append(to[0] * to[1]) or resize(self, to, *more)
    )
    assert ImageSpec(size=(224, 224), fit=fit).for_evaluation(Image.new("RGB", size)).size == (224, 224)
    assert max(areas) < 20 * 224**2


@pytest.mark.parametrize("kind", ["AVIF", "HEIF", "JPEG2000", "TGA", "PPM", "PCX", "QOI", "SGI"])
def test_other_formats_are_read(kind):
    assert np.abs(np.asarray(decode(encoded(smooth(0), kind, quality=95))).astype(int) - smooth(0)).mean() < 3


def test_postscript_is_never_handed_to_another_program():
    with pytest.raises(BadImage, match="not a readable"):
        decode(encoded(smooth(0), "EPS"))


def test_transparency_in_16_bits_is_white_and_no_part_of_the_range():
    values = np.array([[60000, 2048, 4095]], np.uint16)
    image = decode(encoded(Image.fromarray(values), "PNG", transparency=60000))
    assert np.asarray(image)[0, :, 0].tolist() == [255, 128, 255]


def test_a_dark_12_bit_tiff_stays_dark():
    tags = [(256, 2), (257, 1), (258, 12), (259, 1), (262, 1), (273, 8), (277, 1), (278, 1), (279, 3)]
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags)
    file = b"II*\0" + struct.pack("<I", 12) + b"\x40\x01\x00\0" + struct.pack("<H", len(tags)) + entries + bytes(4)
    assert np.asarray(decode(io.BytesIO(file)))[0, :, 0].tolist() == [1024 >> 4, 256 >> 4]


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "PNG")])
def test_a_colour_profile_is_applied(mode, kind):
    """This one calls the first channel blue and the last one red."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
    image = Image.new("RGB", (8, 8), (204, 51, 0)).convert(mode)
    for profile, expected in ((swapped, (0, 51, 204)), (srgb, (204, 51, 0)), (b"damaged", (204, 51, 0))):
        assert decode(encoded(image, kind, icc_profile=profile)).getpixel((0, 0)) == pytest.approx(expected, abs=3)


def test_a_mixed_sample_weighs_what_its_two_labels_do():
    sources, rows = [Pixels(np.zeros((4, 4), np.uint8), "")] * 6, np.arange(6)
    split = ImageSplit(sources, rows % 2, augment=Augment(mixup=1), class_weights=np.float32([1, 5]))
    targets = split.targets(rows, 0)
    share_of_ones = targets.mix * targets.labels + (1 - targets.mix) * targets.mixed_labels
    assert (targets.labels != targets.mixed_labels).any()
    torch.testing.assert_close(targets.weights, 1 + 4 * share_of_ones)
