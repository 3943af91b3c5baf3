import numpy as np
import pytest
from scipy import integrate, stats

from cbm_shards.relabel import annotator_models
from cbm_shards.relabel.annotator_models import DEFAULT_MODELS, CheckedModel, ModelSource, model_sources
from cbm_shards.relabel.draws import Draws, hash_names
from cbm_shards.relabel.parts import model_groups
from formulas import softmax

IMAGES = hash_names(f"n{number}.JPEG" for number in range(40_000))
P = np.array([0.6, 0.25, 0.1, 0.05, 0])
LOG_P = np.tile(np.log(P, where=P > 0, out=np.full(5, -np.inf)), (len(IMAGES), 1))


def follows(drawn, shares):
    return stats.chisquare(np.bincount(drawn), np.array(shares) * len(drawn)).pvalue > 0.001


def chosen(draws, images, models=DEFAULT_MODELS):
    annotator = np.full(len(images), -1)
    for number, positions in enumerate(draws.images_of(images, models).values()):
        assert (annotator[positions] == -1).all()
        annotator[positions] = number
    return annotator


def test_annotators_have_their_stated_shares():
    assert follows(chosen(Draws(random_share=0.1), IMAGES), [0.1, *[0.9 / 16] * 16])
    assert follows(chosen(Draws(), IMAGES) - 1, [1 / 16] * 16)


def test_labels_follow_the_softmax_whoever_was_drawn():
    draws = Draws(random_share=0.1)
    labels = draws.labels(LOG_P, IMAGES, "a")
    assert follows(labels, P[:4])
    assert follows(draws.random_labels(IMAGES, 7), [1 / 7] * 7)
    for other in (chosen(draws, IMAGES), draws.labels(LOG_P, IMAGES, "b"), Draws(seed=1).labels(LOG_P, IMAGES, "a")):
        assert stats.chi2_contingency(stats.contingency.crosstab(labels, other).count).pvalue > 0.001


@pytest.mark.parametrize("beta", [0.1, 0.5])
def test_all_annotators_sample_at_a_gamma_temperature(beta):
    def density(t):
        return softmax(np.log(P[:4] / P[0]) / t) * stats.gamma.pdf(t, 1, scale=1 / beta)

    assert follows(Draws(beta=beta).labels(LOG_P, IMAGES, "a"), integrate.quad_vec(density, 0, np.inf)[0])


def test_a_draw_depends_on_no_other_image_and_on_no_order():
    draws, some = Draws(seed=3, beta=0.5), np.array([900, 5, 77])
    assert np.array_equal(draws.labels(LOG_P[some], IMAGES[some], "a"), draws.labels(LOG_P, IMAGES, "a")[some])
    assert np.array_equal(chosen(Draws(), IMAGES[some], DEFAULT_MODELS[::-1]), chosen(Draws(), IMAGES)[some])


def test_a_sweep_stands_for_its_winner_and_an_mlflow_address_for_its_run(tmp_path, monkeypatch):
    (tmp_path / "sweep.json").write_text('{"format_version": 2, "winner": "best"}')
    assert model_sources([str(tmp_path)], False) == [ModelSource(tmp_path.name, tmp_path / "trials/best")]
    monkeypatch.setattr(annotator_models, "find_run", lambda address: tmp_path)
    assert model_sources(["models:/birds/1"], False) == [ModelSource("models:/birds/1", tmp_path)]


def test_models_are_grouped_to_fit():
    cards = [CheckedModel(ModelSource(str(size)), size, "") for size in (6, 30, 5, 4, 3)]
    assert [[card.parameters for card in group] for group in model_groups(cards, 40)] == [[6, 4], [30], [5, 3]]
