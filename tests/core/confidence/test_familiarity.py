import pytest
import torch

from cbm_core.confidence.familiarity import fit_familiarity, fit_gaussians


def draw(centres, count):
    classes = torch.arange(count) % len(centres)
    return centres[classes] + torch.randn(count, centres.shape[1]), classes


@pytest.mark.parametrize("val_images", [0, 1000])
@pytest.mark.parametrize("class_count", [1, 2, 20])
def test_it_flags_other_images_and_about_three_in_a_hundred_like_ones(class_count, val_images):
    torch.manual_seed(0)
    centres = 2 * torch.randn(class_count, 30)
    familiarity = fit_familiarity(*draw(centres, 600), torch.arange(600) // 120, draw(centres, val_images)[0])
    assert 0.01 < (familiarity(draw(centres, 5000)[0]) > 0).float().mean() < 0.06
    assert (familiarity(draw(2 * torch.randn(50, 30), 500)[0]) > 0).float().mean() > 0.97


def test_with_one_class_the_score_still_ranks_the_images():
    torch.manual_seed(0)
    familiarity = fit_familiarity(*draw(torch.zeros(1, 5), 500), None, torch.randn(200, 5))
    assert (familiarity(torch.linspace(0.1, 2, 10)[:, None].expand(10, 5)).diff() > 0.01).all()


def test_images_that_are_all_alike_give_finite_scores():
    same = torch.ones(10, 4)
    familiarity = fit_familiarity(same, torch.arange(10) % 2, torch.arange(10) % 5, same[:0])
    alike, other = familiarity(torch.tensor([[1.0] * 4, [2.0] * 4]))
    assert alike <= 0 < other < torch.inf


@pytest.mark.parametrize("classes", [[0] * 20 + [1], [0] * 18 + [1, 2, 3], list(range(21))])
def test_no_stored_centre_is_the_features_of_one_image(classes):
    features = torch.randn(21, 8, generator=torch.Generator().manual_seed(0))
    gaussians = fit_gaussians(features, torch.tensor(classes))
    assert torch.cdist(gaussians.centres, (features - gaussians.mean) @ gaussians.projection).min() > 0.5
