import pandas as pd
import pytest
import torch

from allocations import largest_tensor
from uniform_prior import rows_to_label


def clusters(sizes):
    classes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return 6 * torch.eye(32)[classes] + torch.randn(len(classes), 32), classes


def test_it_reaches_small_clusters():
    rows, classes = clusters([300, 100, 50, 50, 30, 30])
    asked = classes[rows_to_label(rows, 16)].tolist()
    assert set(asked) == set(range(6))


def test_asking_in_two_rounds_is_like_asking_once():
    rows, classes = clusters([60] * 6)
    first = rows_to_label(rows, 3)
    assert first == rows_to_label(pd.DataFrame(rows.numpy()), 6)[:3]
    second = rows_to_label(rows, 3, labelled=dict.fromkeys(first, "a class"))
    assert sorted(classes[first + second].tolist()) == list(range(6))


@pytest.mark.parametrize("distinct", [1, 5, 11, 40])
def test_it_never_asks_for_a_copy(distinct):
    rows = torch.cat([torch.zeros(1, 8), torch.randn(distinct - 1, 8)]).repeat(3, 1)
    assert sorted(row % distinct for row in rows_to_label(rows, distinct)) == list(range(distinct))
    with pytest.raises(ValueError, match=f"Only {distinct - 1} distinct samples are left"):
        rows_to_label(rows, distinct, labelled=[2 * distinct])


def test_many_rows_need_no_square_matrix_and_leave_the_random_state():
    rows, before = torch.randn(30_000, 8), torch.get_rng_state()
    assert largest_tensor(lambda: rows_to_label(rows, 2)) <= 2**24
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 0}, "positive integer"),
        ({"features": torch.full((50, 4), torch.nan)}, "holds NaN"),
        ({"labelled": [50]}, "numbered from 0 to 49"),
        ({"labelled": torch.ones(50, dtype=torch.bool)}, "names sample True"),
    ],
)
def test_bad_input_gets_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        rows_to_label(**{"features": torch.randn(50, 4), "count": 3} | change)
