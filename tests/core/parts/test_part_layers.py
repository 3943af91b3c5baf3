"""The pieces of a model with parts, each against values that are worked out another way."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from cbm_core.images.resizing import model_view, view_in_image
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import EncodedRows
from cbm_core.parts.fitting import _visibility_limit
from cbm_core.parts.geometry import cut_out, square_around, strongest_region
from cbm_core.parts.names import meaning_without_part, names_a_side, part_in_name
from cbm_core.parts.readers import PartReaders, fit_concept_layer
from cbm_core.parts.tokens import run_transformer, shrinking_matrix
from cbm_core.schema import Concept, Label, Schema

PARTS = ["bill", "head", "wing", "left wing", "leg", "foot", "Tail"]


@pytest.mark.parametrize(
    ("concept", "part"),
    [
        ("has_bill_length::longer_than_head", "bill"),
        ("has_under_tail_color::buff", "Tail"),
        ("legs", "leg"),
        ("webbed feet", "foot"),
        ("isWingBlack", "wing"),
        ("left wing is torn", "left wing"),
        ("marks::black wing", "wing"),
        ("has_forehead_color::blue", None),
        ("has_shape::long-legged", None),
        ("wing longer than tail", None),
    ],
)
def test_a_concept_belongs_to_the_one_part_in_its_name(concept, part):
    assert part_in_name(concept, PARTS) == part


def test_concepts_mean_the_same_if_only_their_parts_differ():
    def meaning(name, part):
        return meaning_without_part(Concept(name=name, kind="binary", group="", part=part))

    assert meaning("black wing", "wing") == meaning("tail_colour::black", "tail") != meaning("red wing", "wing")
    assert [names_a_side(part) for part in ("left eye", "knee_R", "bright spot")] == [True, True, False]


@pytest.mark.parametrize("size", [(90, 40), (40, 90), (50, 50)])
@pytest.mark.parametrize("crop_fraction", [None, 0.8])
def test_a_point_of_the_models_view_is_traced_back_to_the_image(size, crop_fraction):
    image = Image.new("RGB", size)
    x, y = round(0.55 * size[0]), round(0.4 * size[1])
    image.paste("white", (x - 1, y - 1, x + 1, y + 1))
    view = model_view(np.asarray(image), 200, crop_fraction)[..., 0]
    row, column = (np.argwhere(view > 128).mean(0) + 0.5) / 200
    left, top, width, height = view_in_image(*size, crop_fraction)
    assert [(left + column * width) * size[0], (top + row * height) * size[1]] == pytest.approx([x, y], abs=0.5)


def test_only_the_strongest_connected_region_is_the_object():
    logits = -torch.ones(1, 1, 10, 10)
    logits[..., 1:4, 1:4] = 5
    logits[..., 3, 4:7] = 1  # a tail
    logits[..., 7:9, 7:9] = 4  # another animal
    region = strongest_region(logits)
    assert region.equal(((logits == 5) | (logits == 1)).float())
    centre, size = square_around(region)
    assert size[0].tolist() == pytest.approx([0.66, 0.66])  # six patches, and a margin of 0.03 on each side
    assert centre[0].tolist() == pytest.approx([0.4, 0.33])  # moved down, so that it stays inside


def test_an_object_may_reach_from_corner_to_corner():
    logits = -torch.ones(1, 1, 12, 12)
    logits[..., 0, :] = logits[..., :, -1] = 1
    logits[..., :2, :2] = 9
    assert strongest_region(logits).equal((logits > 0).float())


def test_the_limit_of_visibility_spares_visible_parts_and_does_not_depend_on_how_rare_hidden_ones_are():
    visible = torch.linspace(-2, 0, 1001)
    for count in (3, 3000):
        assert _visibility_limit(visible, torch.full((count,), -2.0))[0] == pytest.approx(-1.8, abs=0.01)
        assert _visibility_limit(visible, torch.full((count,), -7.0)) == pytest.approx((-4, 4 / 3), abs=0.01)
    assert _visibility_limit(visible, torch.empty(0))[0] == pytest.approx(-1.8, abs=0.01)


def test_a_box_is_enlarged_and_mirrored():
    pixels = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(cut_out(pixels, torch.tensor([[0.5, 0.5]]), torch.tensor([[-1.0, 1]])), pixels.flip(3))
    found = cut_out(pixels, torch.tensor([[0.75, 0.25]]), torch.tensor([[0.5, 0.5]]))
    expected = F.interpolate(pixels, 32, mode="bicubic")[..., :16, 16:]
    torch.testing.assert_close(found[..., 3:, :-3], expected[..., 3:, :-3])


@pytest.mark.parametrize("options", [{}, {"dynamic_img_size": False, "reg_tokens": 2, "no_embed_class": True}])
@pytest.mark.parametrize("is_fast", [True, False])
def test_the_tokens_are_timms_at_both_sizes(options, is_fast):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=0, img_size=64, **options).eval()
    resizing = timm.create_model("test_vit", num_classes=0, img_size=64, **options | {"dynamic_img_size": True}).eval()
    resizing.load_state_dict(network.state_dict())

    def expected(pixels):
        (tokens,) = resizing.forward_intermediates(pixels, [-2], output_fmt="NLC", intermediates_only=True)
        return F.normalize(tokens - tokens.mean(2, keepdim=True), dim=2)

    pixels, smaller = torch.randn(3, 3, 64, 64), torch.randn(3, 3, 48, 48)
    with torch.set_grad_enabled(not is_fast):
        tokens, features = run_transformer(network, pixels, "fp32")
        coarse, nothing = run_transformer(network, smaller, "fp32", shrinking_matrix(4, 3))
    torch.testing.assert_close(tokens, expected(pixels), atol=1e-4, rtol=0)
    torch.testing.assert_close(features, network(pixels), atol=1e-4, rtol=0)
    torch.testing.assert_close(coarse, expected(smaller), atol=1e-4, rtol=0)
    assert nothing is None


def test_each_concept_reads_only_its_part_and_borrows_from_its_like_at_another():
    """The tail is labelled in six rows, too few to find the direction of "black" by themselves."""
    concepts = (
        Concept(name="black wing", kind="binary", group="", part="wing"),
        Concept(name="black tail", kind="binary", group="", part="tail"),
        Concept(name="size", kind="real", group=""),
    )
    readers = PartReaders(20, Schema(label=Label(name=""), concepts=concepts, parts=("tail", "wing")))
    features = torch.randn(600, 3, 20, generator=torch.Generator().manual_seed(0))
    truth = torch.stack([features[:, 2, 4] > 0, features[:, 1, 4] > 0, features[:, 0, 9]], 1)
    given = truth[:300].clone()
    given[6:, 1] = torch.nan
    rows = EncodedRows(features[:300].flatten(1), torch.zeros(300), given, fold=torch.arange(300) % 5)
    fit_concept_layer(readers, ConceptLayout(concepts), rows)
    new = features[300:].clone().requires_grad_()
    logits = readers(new.flatten(1))
    assert ((logits[:, :2] > 0) == truth[300:, :2]).float().mean(0).min() > 0.85
    torch.testing.assert_close(logits[:, 2], truth[300:, 2], atol=0.05, rtol=0)
    for unit, slot in enumerate([2, 1, 0]):
        (gradient,) = torch.autograd.grad(logits[:, unit].sum(), new, retain_graph=True)
        assert gradient.abs().sum((0, 2)).nonzero().flatten().tolist() == [slot]
