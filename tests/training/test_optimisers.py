"""The optimisers give the same bits as PyTorch's."""

import copy

import pytest
import torch

from napari_fedcell.training.optimisers import AdamW, GradientDescent, ParameterGroup

RATE_FACTORS = (1.0, 0.1)


@pytest.mark.parametrize(
    ("create_optimiser", "create_reference"),
    [
        (GradientDescent, torch.optim.SGD),
        (
            lambda groups: AdamW(groups, 0.8, 0.1),
            lambda groups: torch.optim.AdamW(groups, betas=(0.8, 0.999), weight_decay=0.1, fused=True),
        ),
    ],
)
def test_updates_equal_those_of_torch(create_optimiser, create_reference):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.Conv2d(4, 1, 3))
    network.to(memory_format=torch.channels_last)
    network[1].bias.requires_grad = False
    expected = copy.deepcopy(network)
    layers = zip(network, RATE_FACTORS, strict=True)
    optimiser = create_optimiser([ParameterGroup([*layer.parameters()], factor) for layer, factor in layers])
    reference = create_reference([{"params": layer.parameters()} for layer in expected])
    for learning_rate in (0.01, 0.03, 0.002):
        inputs = torch.randn(2, 2, 8, 8)
        optimiser.clear_gradients()
        reference.zero_grad()
        for module in (network, expected):
            module(inputs).square().mean().backward()
        for group, factor in zip(reference.param_groups, RATE_FACTORS, strict=True):
            group["lr"] = learning_rate * factor
        optimiser.apply_gradients(learning_rate)
        reference.step()
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close([*optimiser.state.values()], [*reference.state.values()], rtol=0, atol=0)
