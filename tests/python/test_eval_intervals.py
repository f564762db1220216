"""The error bars and verdicts of `octavo eval`, on simulated losses whose mean is known."""

import math

import numpy as np
import pytest

from octavo._quality.intervals import Blocks, critical_t
from octavo._quality.verdicts import judge_scales, judge_setting

TRIALS = 1000


def noise(tokens, window, *, window_effect, trials=TRIALS, seed=0):
    """Rows with a mean of 0: skewed tokens, passages of 64 that move together, and windows too."""
    rng = np.random.default_rng(seed)

    def shared_by(length):
        draws = rng.normal(size=(trials, tokens // length + 2))
        return draws.repeat(length, axis=1)

    own = rng.exponential(size=(trials, tokens)) - 1
    passages = shared_by(64)[:, 29 : 29 + tokens]  # They cross the edges of blocks.
    return 0.05 * (own + 0.3 * passages + window_effect * shared_by(window)[:, :tokens])


def coverage(rows, window):
    blocks = Blocks(rows.shape[1], window)
    return np.mean([(mean := blocks.mean(row.tolist())).low <= 0 <= mean.high for row in rows])


@pytest.mark.parametrize(("freedom", "t"), [(3, 3.1824), (7, 2.3646), (10, 2.2281), (31, 2.0395)])
def test_critical_values_are_those_of_the_tables(freedom, t):
    assert critical_t(freedom) == pytest.approx(t, abs=1e-3)


def test_equal_blocks_give_the_textbook_interval():
    mean = Blocks(2000, 500).mean([1.0] * 500 + [2.0] * 500 + [3.0] * 500 + [6.0] * 500)
    margin = 3.1824 * math.sqrt(14 / 3 / 4)
    assert (mean.low, mean.high) == pytest.approx((3 - margin, 3 + margin), abs=1e-3)


@pytest.mark.parametrize(
    ("tokens", "window", "window_effect"),
    [(2048, 512, 0.3), (3000, 511, 0.3), (4000, 100, 0.3), (1024, 1024, 0), (4096, 4096, 0)],
    ids=["four-windows", "short-last-window", "short-windows", "least-text", "one-window"],
)
def test_intervals_cover_the_truth_where_independent_tokens_would_not(
    tokens, window, window_effect
):
    rows = noise(tokens, window, window_effect=window_effect)
    assert 0.93 <= coverage(rows, window) <= 0.97
    as_if_independent = abs(rows.mean(1)) <= 1.96 * rows.std(1) / math.sqrt(tokens)
    assert as_if_independent.mean() < 0.65


def test_blocks_that_happen_to_agree_do_not_settle_a_noisy_change():
    losses = [0.005 + 0.2 * (-1) ** i for i in range(1024)]
    mean = Blocks(1024, 256).mean(losses)
    assert mean.standard_error == pytest.approx(0.2 / 32)
    assert mean.high - mean.value == pytest.approx(1.95996 * 0.2 / 32, rel=1e-5)
    assert judge_setting(losses, Blocks(1024, 256), 0.01).verdict == "undecided"


def test_intervals_of_independent_tokens_err_on_the_wide_side():
    rows = np.random.default_rng(0).standard_t(4, size=(TRIALS, 2048))
    assert 0.95 <= coverage(rows, 256) <= 0.99


def test_blocks_inside_windows_miss_how_windows_differ():
    """The limit that the manual states, and why a report says which blocks it had."""
    assert not Blocks(4096, 2048).are_whole_windows
    assert 0.4 < coverage(noise(4096, 2048, window_effect=0.3), 2048) < 0.7


@pytest.mark.parametrize("window", [1, 100, 255, 256, 1000, 4095, 32_767])
@pytest.mark.parametrize("tokens", [1024, 1279, 5000, 32_767, 200_000])
def test_blocks_are_long_and_hold_every_token_once(tokens, window):
    window = min(window, tokens)
    blocks = Blocks(tokens, window)
    begins, ends = zip(*blocks.spans, strict=True)
    assert (*begins, tokens) == (0, *ends)
    assert 4 <= len(begins) <= 32
    assert min(np.subtract(ends, begins)) >= 256
    assert not blocks.are_whole_windows or all(begin % window == 0 for begin in begins)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [(0.002, "within"), (-0.002, "within"), (0.03, "outside"), (-0.03, "outside")],
)
def test_clear_changes_get_their_verdict(change, verdict):
    (row,) = noise(65_536, 2048, window_effect=0.1, trials=1) + math.log1p(change)
    assert judge_setting(row.tolist(), Blocks(65_536, 2048), 0.01).verdict == verdict


def test_a_tie_is_seldom_decided():
    blocks, rows = Blocks(2048, 256), noise(2048, 256, window_effect=0.1)
    at_threshold = [judge_setting(row, blocks, 0.1) for row in (rows + math.log(1.1)).tolist()]
    equal_scales = [judge_scales("", row, row, blocks) for row in rows.tolist()]
    for found in (at_threshold, equal_scales):
        assert 0.93 <= np.mean([each.verdict == "undecided" for each in found]) <= 0.97


def test_the_forecast_of_text_usually_decides():
    def judge(tokens, seed):
        (row,) = noise(tokens, 256, window_effect=0.1, trials=1, seed=seed) + math.log(1.015)
        return judge_setting(row.tolist(), Blocks(tokens, 256), 0.01)

    forecasts = [judge(2048, seed).tokens_to_decide for seed in range(300)]
    forecasts = [tokens for tokens in forecasts if tokens]
    assert len(forecasts) > 150
    second = [judge(tokens, 1000 + i).verdict for i, tokens in enumerate(forecasts)]
    assert 0.6 < second.count("outside") / len(second) < 0.9


def test_a_change_at_the_threshold_has_no_forecast():
    losses = [math.log(1.01) + (-1) ** (i // 256) / 100 for i in range(1024)]
    found = judge_setting(losses, Blocks(1024, 256), 0.01)
    assert (found.verdict, found.tokens_to_decide) == ("undecided", None)
