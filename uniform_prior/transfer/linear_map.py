"""Reading a linear map off a head's outputs, however the head is packaged, and checking it on the user's rows."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from uniform_prior.features.rows import in_blocks

Scorer = Callable[[Tensor], Tensor]  # from rows to logits

_CHECKED_ROWS = 256  # of each set of features
_COARSEST_FLOAT32 = 2**-10  # a GPU may multiply in TensorFloat-32
LAST_LAYER = (
    'Pass the last linear layer, and its inputs as features: embed(model, loader, layer=that_layer, source="input"). '
    "Of a scikit-learn pipeline, pass pipeline[-1] and pipeline[:-1].transform(features)."
)


def per_class(logits: Tensor) -> Tensor:
    return pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def some_rows(rows: Tensor) -> Tensor:
    """Finite rows from all over the matrix, and at least two."""
    rows = rows[:: len(rows) // _CHECKED_ROWS + 1].detach()
    rows = rows[rows.isfinite().all(1)]
    return rows if len(rows) > 1 else torch.cat([rows, rows.new_ones(2, rows.shape[1])])


def read_linear_map(scorer: Scorer, samples: Mapping[str, Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and the bias. They give the scorer's logits up to one constant a row, which no softmax sees."""
    for name, rows in samples.items():
        first = _first_logits(scorer, rows, name)
    # A power of two rounds no weight, and one this large keeps the bias from rounding any.
    step = 2.0**8 if torch.float16 in (rows.dtype, first.dtype) else 2.0**80
    width, logits = rows.shape[1], first.shape[1]
    try:
        bias = scorer(rows.new_zeros(1, width)).to(like)[0]
        weight = like.new_empty(logits, width)
        for axes in torch.arange(width, device=rows.device).split(max(2**20 // max(width, logits), 1)):
            probes = rows.new_zeros(len(axes), width).scatter(1, axes[:, None], step)
            weight[:, int(axes[0]) : int(axes[-1]) + 1] = (scorer(probes).to(like) - bias).T / step
    except ValueError as error:  # no linear map refuses a row
        raise TypeError(
            f"The head is not a linear map, since it refuses some inputs ({error}). {LAST_LAYER}"
        ) from error
    tolerance = 2 * max(torch.finfo(first.dtype).eps, _COARSEST_FLOAT32)
    for name, rows in samples.items():
        for block in in_blocks(rows, result_width=logits):
            _check(scorer(block).to(like), block.to(like), weight, bias, tolerance, name)
    return weight, bias


def _first_logits(scorer: Scorer, rows: Tensor, name: str) -> Tensor:
    """Real rows come first, because the probes would ruin the statistics of a batch norm that is still learning."""
    try:
        logits, again = scorer(rows[[0, -1]]), scorer(rows[[0, 0]])
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise ValueError(
            f"The head gives no logits for {name}, of width {rows.shape[1]} and in {rows.dtype}: {error}\nPass the "
            'head\'s inputs: embed(model, loader, layer=head, source="input"). If it takes or returns more than one '
            "matrix, wrap it in a function from (samples, width) to (samples, classes)."
        ) from error
    if logits.isnan().any():
        raise ValueError("The head's weights hold NaN or infinity. Load a checkpoint from before training diverged.")
    if not torch.allclose(logits[0], again[0], rtol=0.02, atol=1e-3):
        raise ValueError(
            "The head gives one sample different logits from call to call, as dropout and batch norm do in training. "
            "Call eval() on the modules that it uses."
        )
    return logits


def _check(logits: Tensor, rows: Tensor, weight: Tensor, bias: Tensor, tolerance: float, name: str) -> None:
    errors = per_class(logits - linear(rows, weight, bias))
    rounding = per_class(tolerance * linear(rows.abs(), weight.abs(), bias.abs()))
    if errors.isfinite().all() and ((errors - rounding).amax(1) <= (errors + rounding).amin(1)).all():
        return
    if ((logits >= 0) & (logits <= 1)).all():
        raise TypeError(
            "The head is not a linear map, and its outputs lie between 0 and 1, like probabilities. "
            f"Leave out a final softmax or sigmoid. {LAST_LAYER}"
        )
    raise TypeError(
        f"The head is not a linear map: no weights and bias give its logits for {name}. It may hold an activation, "
        f"normalise each sample, or mask a class with -inf. {LAST_LAYER}"
    )
