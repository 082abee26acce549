"""What to try next, by rules of thumb on the measures."""

import math
from collections.abc import Iterator, Mapping

Measures = Mapping[str, float]

_ROWS_TO_TELL_DEAD_FROM_RARE = 1000
_MANY_DEAD, _MANY_MORE_DEAD = 0.2, 0.1
_CLEAR_RISE = 0.1  # of the baseline's distance, or of the prior's interquartile range if that is more
_FEW_DIRECTIONS = 0.5


def advise(now: Measures, baseline: Measures | None, *, rows: int, width: int, prior_spread: float) -> Iterator[str]:
    """The most pressing first. There is always at least one."""
    if math.isnan(now["distance_to_prior"]):
        yield "The features are not finite. Lower the learning rate or the regularizer's weight, and train again."
        return
    if dead := _on_dead_units(now["dead_units"], None if baseline is None else baseline["dead_units"], rows):
        yield dead
    elif baseline is not None:  # dead units move the features away too, and the two remedies contradict each other
        start = baseline["distance_to_prior"]
        if now["distance_to_prior"] - start > _CLEAR_RISE * max(start, prior_spread):
            yield (
                "The features moved away from the prior. If gradient_ratio() is far below 1, raise the weight. "
                'Otherwise try divergence=SampleQuantile() with weight="recommended".'
            )
    if 0 < now["effective_rank"] < _FEW_DIRECTIONS * min(rows - 1, width):
        yield "A few directions hold most of the spread. For new classes, try a Uniformizer on these features."
    if baseline is None:
        yield "To see what a regularizer changed, pass the features of a model trained without it as baseline=."
    yield "Let a validation score decide: sweep() the weight, with FeatureL2 or weight decay as a control."


def _on_dead_units(now: float, before: float | None, rows: int) -> str | None:
    if not (now >= _MANY_DEAD if before is None else now - before >= _MANY_MORE_DEAD):
        return None
    if rows < _ROWS_TO_TELL_DEAD_FROM_RARE:
        return (
            f"{now:.0%} of the units look dead, but on {rows:,} rows so does a unit that rarely fires. "
            f"Diagnose at least {_ROWS_TO_TELL_DEAD_FROM_RARE:,} rows."
        )
    against = "" if before is None else f", against {before:.0%} in the baseline"
    return (
        f"{now:.0%} of the units are dead{against}. Lower the regularizer's weight, or regularize the features "
        "before their ReLU. If they die without a regularizer too, lower the learning rate."
    )
