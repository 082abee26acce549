import pytest
import torch
from torch import nn

from allocations import largest_tensor
from support import assert_identical
from uniform_prior import adapt_head
from uniform_prior.transfer.plain_linear import PRIOR_ROWS, SLOPE_STEP, fit_linear

WIDTH, CLASSES = 40, 4
pytestmark = pytest.mark.filterwarnings("ignore:The plain layer")


def draw(count, shift=0.0):
    noise = torch.randn(count, WIDTH) + shift * (torch.arange(WIDTH) % 4 == 0)
    return (3 * torch.eye(WIDTH)[torch.arange(count) % CLASSES] + noise).relu()


def agreement(first, second, rows):
    return float((first(rows).argmax(1) == second(rows).argmax(1)).float().mean())


@pytest.fixture
def old():
    head = nn.Linear(WIDTH, CLASSES, bias=False)
    nn.init.eye_(head.weight)
    return head


@pytest.fixture
def head(old):
    return adapt_head(old, draw(400), draw(400, 2))


@pytest.mark.parametrize("logits", [1, CLASSES])
@pytest.mark.parametrize("count", [2, 500])
@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_a_linear_head_comes_back_as_it_is(logits, count, unit):
    old, rows = nn.Linear(WIDTH, logits), unit * draw(500)
    old.weight.data /= unit
    linear = adapt_head(old, rows, rows).to_linear(rows[:count])
    assert (type(linear), linear.agreement) == (nn.Linear, 1)
    torch.testing.assert_close((unit * linear.weight, linear.bias), (unit * old.weight, old.bias), atol=1e-5, rtol=0)


@pytest.mark.parametrize("count", [10, 1000])
def test_it_follows_the_adapted_head_on_new_rows_with_weights_of_a_usual_size(old, head, count):
    linear, fresh = head.to_linear(draw(count, 2)), draw(4000, 2)
    assert agreement(linear, head, fresh) > max(0.85, agreement(old, head, fresh) + 0.05)
    assert linear.weight.norm() < 3 * head(fresh).std(0).norm() / fresh.std(0).mean()


def test_one_very_long_row_does_no_harm(head):
    rows, fresh = draw(1000, 2), draw(4000, 2)
    clean = agreement(head.to_linear(rows), head, fresh)
    rows[0] *= 1000
    assert agreement(head.to_linear(rows), head, fresh) > clean - 0.01


def test_the_agreement_is_that_on_new_rows_and_copies_do_not_raise_it(head):
    rows = draw(1000, 2)
    linear = head.to_linear(rows)
    assert linear.agreement == pytest.approx(agreement(linear, head, draw(4000, 2)), abs=0.025)
    assert head.to_linear(rows.repeat(3, 1)).agreement == linear.agreement


def test_it_equals_a_naive_fit_that_leaves_out_each_row_and_warns_of_a_poor_one():
    rows, mixing = torch.randn(40, 6).double(), torch.randn(6, 3).double()

    def wavy(rows):
        return (2 * rows @ mixing).sin()

    mean, variance = rows.mean(0), rows.var(0, correction=0).mean()
    steps = SLOPE_STEP * variance.sqrt() * torch.eye(6).double()
    slopes = (wavy(mean + steps) - wavy(mean - steps)) / (2 * steps[0, 0])
    pull = (PRIOR_ROWS * variance).sqrt()

    def naive(kept):
        inputs = torch.cat([nn.functional.pad(kept, (0, 1), value=1), pull * torch.eye(6, 7).double()])
        solution = torch.linalg.lstsq(inputs, torch.cat([wavy(kept), pull * slopes])).solution
        return lambda rows: rows @ solution[:-1] + solution[-1]

    with pytest.warns(UserWarning, match="agrees with the adapted head on only"):
        linear = fit_linear(wavy, rows)
    torch.testing.assert_close(linear(rows), naive(rows)(rows))
    left_out = [agreement(naive(rows[torch.arange(40) != row]), wavy, rows[row, None]) for row in range(40)]
    assert linear.agreement == pytest.approx(sum(left_out) / 40)


def test_it_can_be_fine_tuned_wherever_it_was_made_and_draws_no_random_numbers(head):
    rows = draw(100, 2)
    random, expected = torch.get_rng_state(), head.to_linear(rows)
    with torch.inference_mode(), torch.autocast("cpu"):
        linear = head.to_linear(rows.numpy())
    assert_identical((linear.state_dict(), torch.get_rng_state()), (expected.state_dict(), random))
    linear(rows).sum().backward()
    torch.optim.SGD(linear.parameters()).step()
    assert not torch.equal(linear.weight, expected.weight)


def test_many_rows_and_classes_are_worked_on_in_blocks():
    head, rows = nn.Linear(4, 5000), torch.randn(1000, 4)
    assert largest_tensor(lambda: fit_linear(head, rows)) <= 2**20


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (torch.ones(0, WIDTH), "at least 2 distinct samples"),
        (torch.ones(9, WIDTH), "at least 2 distinct samples"),
        (torch.ones(9, 5), "have width 5"),
        (torch.full((9, WIDTH), torch.nan), "holds NaN"),
    ],
)
def test_bad_rows_are_named(head, rows, message):
    with pytest.raises(ValueError, match=message):
        head.to_linear(rows)
