"""What holds for every registered method."""

import pytest
import torch

from fgvc_train.errors import SettingsError
from fgvc_train.methods import METHODS, method_name
from tests.support import FAMILIES, build, disturb, images_for


@pytest.mark.parametrize("backbone", FAMILIES)
@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_the_deployed_module_gives_the_training_models_results_at_any_batch(method, backbone):
    model = disturb(build(method, backbone))
    images, deployed = images_for(model, 3), model.deploy().eval()
    expected, together = model(images), deployed(images)

    assert list(together)[:3] == ["logits", "embedding", "heatmap"]
    assert together["logits"].shape == (3, 4)
    assert not torch.allclose(together["logits"][0], together["logits"][1])
    for name in together.keys() & expected.keys():
        torch.testing.assert_close(together[name], expected[name], atol=1e-4, rtol=1e-4)
    for name, alone in deployed(images[1:2]).items():
        torch.testing.assert_close(alone, together[name][1:2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_the_deployed_module_holds_all_weights_but_those_declared_as_training_only(method):
    model = build(method)

    def count(module):
        return sum(weight.numel() for weight in module.parameters())

    dropped = sum(count(model.get_submodule(name)) for name in model.training_only)
    assert count(model.deploy()) == count(model) - dropped


@pytest.mark.parametrize("method", METHODS)
def test_the_papers_recipe_is_valid(method):
    model = build(method, recipe="paper")
    assert model.config.recipe == type(model).paper_recipe
    assert model.config.recipe.optimizer == "sgd"


def test_spellings_are_accepted_and_an_unknown_name_lists_the_methods():
    assert method_name("D-C_L") == "dcl"
    with pytest.raises(SettingsError, match="baseline, dcl"):
        method_name("resnet")


@pytest.mark.parametrize(("balance", "expected"), [(False, 0.1), (True, 0.5)])
def test_balance_gives_a_rare_class_even_odds_where_photos_show_no_difference(balance, expected):
    model = build("baseline", classes=2, balance=balance, label_smoothing=0)
    labels = torch.tensor([0] * 9 + [1])
    model.note_sampling(labels)
    logits = torch.zeros(2, requires_grad=True)
    for _ in range(200):
        loss = model.cross_entropy(logits.expand(10, 2), labels)
        logits = logits - 2 * torch.autograd.grad(loss, logits)[0]
    assert logits.softmax(0)[1].item() == pytest.approx(expected, abs=0.01)
