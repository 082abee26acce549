import divergent_long
import small_data
from benchmark_runs import first_weights, smoke


def test_variants_start_alike_learn_differently_and_are_timed(tmp_path):
    with first_weights() as started:
        data = small_data.write(tmp_path / "data", "omniglot")
        results = smoke(divergent_long.BENCHMARK, data, tmp_path / "out", "--only", "transductive:", "zero head")
    weights = started["Omniglot, transductive"]
    assert set(weights) == {"random labels", "search", "5 search steps, value weights"}
    assert len(set(weights.values())) == 1
    records = [row.records[0] for row in results.rows if row.variant in weights and "shorter" not in row.cell]
    curves = [record["stages"]["train"]["curves"] for record in records]
    assert len({str(curve["loss"]) for curve in curves}) == 3
    assert all(curve["seconds"][0][1] == 0 < curve["seconds"][-1][1] for curve in curves)
    untrained = results.row("Omniglot, transductive", "random initialization")
    zero_head = results.row("Omniglot, transductive, shorter", "random initialization, zero head")
    assert zero_head.values("rank") == untrained.values("rank") != results.rows[0].values("rank")


def test_trials_differ_from_each_other_and_never_score_a_test_class(tmp_path):
    data, flags = small_data.write(tmp_path / "data", "omniglot"), ("--validate", "--only", ": random labels")
    results = smoke(divergent_long.BENCHMARK, data, tmp_path / "out", *flags)
    records = [row.records[0] for row in results.rows]
    assert {record["settings"]["splits"] for record in records} == {"validate"}
    assert len({str(record["stages"]["train"]["curves"]["loss"]) for record in records}) > 2
