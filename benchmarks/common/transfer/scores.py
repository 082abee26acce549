"""The scores of one set of features, and their names in a result."""

import math

import torch
from torch import Tensor

from common.dml.scores import recall_at_1
from common.nearest_mean import WAYS, nearest_mean_accuracy
from uniform_prior import diagnose
from uniform_prior.evaluation import retrieval

RECALL, ONE_SHOT = SCORES = ("recall@1", "1-shot")
MAP_AT_R = "map@r"
SEARCH_SCORES = (RECALL, MAP_AT_R)
_SPREAD_ROWS = 2000


def key(score: str, setting: str = "", *, tuning: bool = False) -> str:
    return "tuning " * tuning + score + (f" at {setting}" if setting else "")


def scores(features: Tensor, labels: Tensor, *, tasks: int, seed: int) -> dict[str, float]:
    """In percent. A class of one row can be neither found nor learnt, and only distracts the retrieval."""
    _, members, sizes = labels.unique(return_inverse=True, return_counts=True)
    usable = sizes[members] > 1
    ways = min(WAYS, int((sizes > 1).sum()))
    one_shot = nearest_mean_accuracy(features[usable], labels[usable], ways=ways, shots=1, tasks=tasks, seed=seed)
    return {RECALL: round(recall_at_1(features, labels), 3), ONE_SHOT: round(one_shot, 3)}


def search_scores(features: Tensor, labels: Tensor) -> dict[str, float]:
    """In percent, for the fitted classes, where there is nothing left to learn from one shot."""
    found = retrieval(features, labels, k=1)
    return {score: round(100 * found[score], 3) for score in SEARCH_SCORES}


def spread(features: Tensor) -> dict[str, float]:
    """How evenly rows of unit length cover their sphere. The uniformity loss is Wang and Isola's (2020), at t = 2."""
    rows = features[:: math.ceil(len(features) / _SPREAD_ROWS)]
    cosines = (rows @ rows.T)[~torch.eye(len(rows), dtype=torch.bool)]
    return {
        "mean cosine": float(cosines.mean()),
        "uniformity loss": float((4 * cosines - 4).exp().mean().log()),
        "effective rank": diagnose(rows).effective_rank,
    }
