"""Composed augmentations, against NumPy and torchvision."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, RandAugment, autoaugment
from torchvision.transforms import functional as F

import toy
from cbm_core import UserError
from cbm_shards import Loader
from cbm_shards.images import augment
from cbm_shards.images.rand_augment import OPERATIONS


def pixels(data, steps, epoch=0, batch_size=49, **options):
    loader = Loader(
        data, batch_size=batch_size, image_size=16, augment=steps, shuffle=False, crop_fraction=1, **options
    )
    return torch.cat([batch.image for batch in loader.batches(epoch)]).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(("steps", "forms"), [("vflip", [(0, 0), (2, 1)]), ("rot90", [(n, 0) for n in range(4)])])
def test_each_image_takes_one_of_the_exact_forms_and_all_occur(data, steps, forms):
    found = [
        [np.array_equal(augmented, np.rot90(plain, turns)[:, :: -1 if mirrors else 1]) for turns, mirrors in forms]
        for augmented, plain in zip(pixels(data, steps), pixels(data, "none"), strict=True)
    ]
    assert (np.sum(found, 1) == 1).all()
    assert np.sum(found, 0).min() >= 49 / len(forms) / 2


def test_rotation_is_torchvisions_but_for_the_reflected_corners():
    image = np.asarray(
        Image.fromarray(np.random.default_rng(0).integers(40, 256, (8, 8, 3), np.uint8)).resize((48, 48))
    )
    rotated = image[None].copy()
    augment._rotate(rotated, np.array([25.0]))
    theirs = np.asarray(F.rotate(Image.fromarray(image), 25, InterpolationMode.BILINEAR))
    assert np.abs(rotated[0].astype(int) - theirs)[10:-10, 10:-10].max() <= 2
    assert theirs[0, 0].max() == 0
    assert rotated[0, 0, 0].min() > 0


@pytest.mark.parametrize("magnitude", [9, 22])
def test_randaugments_operations_are_torchvisions(magnitude):
    image = Image.fromarray(np.random.default_rng(0).integers(30, 220, (40, 40, 3), np.uint8))
    space = RandAugment()._augmentation_space(31, (40, 40))
    assert list(space) == list(OPERATIONS)
    for name, (strengths, is_signed) in space.items():
        for sign in (1, -1):
            strength = float(strengths[magnitude]) if strengths.ndim else 0.0
            theirs = autoaugment._apply_op(
                image, name, strength * (sign if is_signed else 1), InterpolationMode.NEAREST, None
            )
            assert np.mean(np.asarray(OPERATIONS[name](image, sign * magnitude / 30)) == np.asarray(theirs)) > 0.97, (
                name
            )


def test_a_composition_depends_on_seed_epoch_and_sample_alone(data):
    steps = "crop-jitter-flip-vflip-rot90-rotate:20-shift:0.1-randaugment:3:12"
    whole = pixels(data, steps)
    with toy.decoding_in_processes():
        assert np.array_equal(pixels(data, steps, batch_size=5, threads=2), whole)
    for other in (pixels(data, steps, epoch=1), pixels(data, steps, seed=1)):
        assert (other != whole).any((1, 2, 3)).all()
    assert np.array_equal(pixels(data, "crop-rotate:0-randaugment:0"), pixels(data, "crop"))


def test_a_list_is_the_same_as_hyphens():
    assert toy.config(settings={"augment": ["crop", "rotate:30"]}) == toy.config(settings={"augment": "crop-rotate:30"})


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("crop-rotation", "Unknown augmentation 'rotation'. Did you mean 'rotate'"),
        ("rotate:400", "degrees from 0 to 180"),
        ("rotate:nan", "degrees from 0 to 180"),
        ("flip:0.3", "takes no number"),
        ("rotate:far", "cannot be called as rotate:far"),
        ("flip-flip", "has a step twice"),
        ("rotate-crop", "put it first"),
    ],
)
def test_mistakes_are_named(steps, message):
    with pytest.raises(UserError, match=message):
        toy.config(settings={"augment": steps})
