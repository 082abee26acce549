import torch

import routes
import small_data
from benchmark_runs import smoke
from common.data import ImageSet
from common.routes.cells import FROZEN, SCRATCH, TUNED, parts_of


def test_every_route_is_scored_with_both_classifiers(tmp_path):
    results = smoke(routes.BENCHMARK, small_data.write(tmp_path / "data", "omniglot"), tmp_path / "out")
    assert [row.variant for row in results.rows] == [FROZEN, TUNED, SCRATCH]
    for row in results.rows:
        assert min(row.values(metric)[0] for metric in ("5-shot", "5-shot, logistic")) > 10  # chance is 5
    assert all(TUNED in table for table in routes.tables(results)[1::2])


def test_no_scored_image_is_learned_from():
    numbers = torch.arange(1500)
    parts = parts_of(ImageSet(numbers, numbers % 50, tuple(map(str, range(50)))), 200)
    unlabelled, pool, scored = (set(parts[name].images.tolist()) for name in ("unlabelled", "pool", "scored"))
    assert pool < unlabelled
    assert not scored & unlabelled
    assert parts["pool"].labels.bincount().tolist() == parts["scored"].labels.bincount().tolist() == [10] * 20
