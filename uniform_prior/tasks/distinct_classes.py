"""How likely a random batch is to hold no class twice."""

import math

from uniform_prior._support.checks import is_count, require


def chance_of_distinct_classes(*, classes: int, images_per_class: int, batch_size: int) -> float:
    """Returns the probability that a random batch holds no class twice.

    `AugmentedViews` and `Umtra` treat each image as a class of its own, and this says how often that is right for a
    whole task. The images are drawn without replacement. It is Eq. 11 of the paper on divergent search.

    Args:
        classes: The number of true classes in the dataset.
        images_per_class: How many images each of them has.
        batch_size: How many images are drawn.

    Examples:
        >>> from uniform_prior.tasks import chance_of_distinct_classes
        >>> round(chance_of_distinct_classes(classes=1200, images_per_class=20, batch_size=5), 2)  # Omniglot
        0.99
        >>> round(chance_of_distinct_classes(classes=10, images_per_class=5000, batch_size=5), 2)  # CIFAR-10
        0.3
    """
    for name, value in {"classes": classes, "images_per_class": images_per_class, "batch_size": batch_size}.items():
        require(is_count(value), name, value, "a positive integer")
    total = classes * images_per_class
    require(batch_size <= total, "batch_size", batch_size, f"at most the number of images, {total}")
    if batch_size > classes:
        return 0.0
    return math.prod((total - drawn * images_per_class) / (total - drawn) for drawn in range(batch_size))
