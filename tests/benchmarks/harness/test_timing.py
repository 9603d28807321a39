import numpy as np

from fgvc_bench.harness.timing import Ratio, interleave


def test_the_interval_covers_the_true_ratio():
    random = np.random.default_rng(0)
    ratios = [Ratio.of(random.normal(np.log(1.05), 0.02, size=8)) for _ in range(1000)]
    assert 930 <= sum(ratio.low <= 1.05 <= ratio.high for ratio in ratios) <= 970


def test_every_round_runs_each_call_in_a_new_order():
    log = []
    times = interleave({name: lambda name=name: log.append(name) for name in "abcdefgh"}, seconds=0)
    rounds = [tuple(log[start : start + 8]) for start in range(16, len(log), 8)]
    assert {len(values) for values in times.values()} == {len(rounds)}
    assert all(sorted(order) == list("abcdefgh") for order in rounds)
    assert len(set(rounds)) > 1
