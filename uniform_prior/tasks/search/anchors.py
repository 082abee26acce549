"""The teacher's head start in the default search, which is ours and not the paper's.

A random head splits images along the model's strongest directions, and learning such tasks only strengthens those.
Here each class gathers around one image, by a similarity in which no direction dominates.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_LENGTH = math.sqrt(2)  # of each class's weights, as under Glorot's initialization


def anchor_heads(features: Tensor, ways: int, *, whiten: bool) -> Tensor:
    """From (tasks, images, width) to flat heads, whose classes are anchored on each task's first `ways` images.

    With the centred features as the rows of X, an anchor x gets the weights (XᵀX + λI)⁻¹ x, where λ is the rows' mean
    squared length. Without `whiten` it gets x.
    """
    rows = features.cpu().nan_to_num(0, 0, 0)  # a small matrix, whose SVD not every device has
    mean = rows.mean(1, keepdim=True)
    rows = rows - mean
    weights = rows[:, :ways]
    if whiten:
        left, values, right = torch.linalg.svd(rows, full_matrices=False)
        values = F.normalize(values, dim=1, eps=torch.finfo(values.dtype).tiny)  # so that λ is 1 / images
        weights = (left[:, :ways] * (values / (values.square() + 1 / rows.shape[1]))[:, None]) @ right
    weights = HEAD_LENGTH * F.normalize(weights, dim=2)
    return torch.cat([weights.flatten(1), -(mean @ weights.mT).flatten(1)], dim=1).to(features.device)
