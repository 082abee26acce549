"""What unlabelled rows say about a few labelled classes: a linear map, from rounds of self-training."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from uniform_prior.features.rows import probabilities_

# Chosen on the tuning cases of benchmarks/few_labels.py.
ROUNDS = 8
RIDGE = 6.0  # in mean eigenvalues of the rows' second moments
SHARPNESS = 2.5  # of a vote, on scores whose root mean square is 1
NO_CLASS = 1.2  # the score of the extra class that takes the rows which fit no other
DOUBT = 4  # the power of the typicality


class SelfTraining:
    """For points of unit length, of which the first `labelled` may have labels and the rest have none."""

    def __init__(self, points: Tensor, labelled: int) -> None:
        self.points, self.labelled = points, labelled
        self.regression = _ridge_regression(points) if labelled < len(points) else None

    def weights(self, targets: Tensor) -> Tensor:
        """(width, classes), for one-hot targets in which a row of zeros is left out. They are 0 if nothing is known."""
        if self.regression is None:
            return targets.new_zeros(self.points.shape[1], targets.shape[1])
        weights = self._standardised(self.regression[:, : self.labelled] @ targets)
        for _ in range(ROUNDS):
            scores = pad(self.points[self.labelled :] @ weights, (0, 1), value=NO_CLASS)
            votes = probabilities_(SHARPNESS * scores)[:, :-1]
            weights = self._standardised(self.regression @ torch.cat([targets, votes]))
        scores = self.points @ (self.regression[:, self.labelled :] @ votes)
        return _typicality(scores, targets, votes) ** DOUBT * weights

    def _standardised(self, weights: Tensor) -> Tensor:
        """So that a class which has won many rows does not win the rest by its size."""
        return weights / (self.points @ weights).square().mean(0).sqrt().clamp(min=1e-20)


def _typicality(scores: Tensor, targets: Tensor, votes: Tensor) -> Tensor:
    """Near 1 if a class's labelled rows score as high as its voters do, under a map that only the voters have taught.

    It is low if the voters are of another class, or are so few that each mostly recognises itself.
    """
    labelled = (scores[: len(targets)] * targets).sum(0) / targets.sum(0)
    voters = (scores[len(targets) :] * votes).sum(0) / votes.sum(0)
    return (labelled / voters.clamp(min=1e-30)).clamp(0, 2).mean().clamp(max=1)


def _ridge_regression(points: Tensor) -> Tensor:
    """The matrix (width, rows) that takes any targets to their weights."""
    count, width = points.shape
    narrow = points if width <= count else points.T
    gram = narrow.T @ narrow
    gram.diagonal().add_(RIDGE * count / width)
    solved = torch.cholesky_solve(narrow.T, torch.linalg.cholesky(gram))
    return solved if width <= count else solved.T
