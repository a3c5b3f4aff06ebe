"""The CPU's recurrences against their definitions, token by token in float64."""

import pytest
import torch
from torch.nn.functional import normalize

from keelrl_dtensor.model import cpu_scans

ROWS, HEADS, KEY, VALUE = 2, 3, 8, 5


def by_definition(state, query, key, value, log_decay, beta):
    query, key, outputs = normalize(query, dim=-1) * KEY**-0.5, normalize(key, dim=-1), []
    for at in range(value.shape[1]):
        state = state * log_decay[:, at, :, None, None].exp()
        error = value[:, at] - torch.einsum("bhk,bhkv->bhv", key[:, at], state)
        state = state + torch.einsum("bhk,bhv,bh->bhkv", key[:, at], error, beta[:, at])
        outputs.append(torch.einsum("bhk,bhkv->bhv", query[:, at], state))
    return torch.stack(outputs, 1), state


def random_inputs(length):
    """One head hardly forgets, and one forgets at once. The first row's keys are nearly parallel."""
    torch.manual_seed(length)
    query, key, value = (torch.randn(ROWS, length, HEADS, width) for width in (KEY, KEY, VALUE))
    key[0] += 10
    log_decay = -torch.rand(ROWS, length, HEADS) * torch.tensor([0.001, 0.5, 20])
    return [torch.randn(ROWS, HEADS, KEY, VALUE), query, key, value, log_decay, torch.rand(ROWS, length, HEADS)]


@pytest.mark.parametrize("length", [1, 7, 64, 65, 200])
def test_the_delta_rule_and_its_gradients(length):
    inputs = [part.requires_grad_() for part in random_inputs(length)]
    found, expected = cpu_scans.delta_rule(*inputs), by_definition(*(part.double() for part in inputs))
    weights = [torch.randn_like(part) for part in found]
    found_gradients, expected_gradients = (torch.autograd.grad(each, inputs, weights) for each in (found, expected))
    for ours, theirs in zip([*found, *found_gradients], [*expected, *expected_gradients], strict=True):
        torch.testing.assert_close(ours, theirs.float(), atol=1e-4, rtol=1e-4)


def test_a_step_of_the_delta_rule_updates_the_state_in_place():
    state, *token = random_inputs(1)
    expected = by_definition(state, *token)
    torch.testing.assert_close((cpu_scans.delta_rule_step(state, *token), state), expected)
