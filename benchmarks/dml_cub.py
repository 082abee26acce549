"""Table 3 and section 4.6 of Uniform Priors on birds: retrieval among classes that training never saw."""

import math
from dataclasses import replace

from common.data import ImageSet
from common.dml.settings import BASELINE, REGULARIZED, Settings
from common.dml.table import CPU, FULL_LENGTH, INCEPTION, PAPER, SCHEDULED, benchmark
from common.dml.training import steps_an_epoch, training_classes
from common.harness import main

PAPER_STEPS = 7800  # 150 epochs of 5,864 images, in whole batches of 112


def at_full_length(settings: Settings, half: ImageSet) -> Settings:
    """As many steps as the paper, at its rates."""
    classes = training_classes(len(half.class_names))
    epochs = math.ceil(PAPER_STEPS / steps_an_epoch(half.labels, classes, settings.batch))
    return replace(settings, epochs=epochs, speedup=1.0, schedule="none", evaluations=PAPER.evaluations)


BENCHMARK = benchmark(
    name="dml_cub",
    subject="CUB-200",
    data_set="cub",
    cpu=replace(CPU, stored_size=(128, 128), size=(128, 128), batch=32),
    cpu_cells={
        INCEPTION: lambda settings, _: replace(settings, speedup=5),  # at ResNet-18's rate, validation only falls
        FULL_LENGTH: at_full_length,
    },
    # Figures that could not be read from the paper's text are left out.
    paper={
        ("margin", BASELINE): {"nmi": 68.2},
        ("margin", REGULARIZED): {"nmi": 69.5},
        ("normalised softmax", BASELINE): {"nmi": 66.8},
        ("normalised softmax", REGULARIZED): {"nmi": 68.8},
        ("multi-similarity", BASELINE): {"nmi": 68.6},
        ("multi-similarity", REGULARIZED): {"nmi": 70.3},
        (SCHEDULED, REGULARIZED): {"recall@1": 66.3, "nmi": 70.5},
        (INCEPTION, BASELINE): {"recall@1": 65.7},
        (INCEPTION, REGULARIZED): {"recall@1": 68.5, "nmi": 71.7},
    },
)

if __name__ == "__main__":
    main(BENCHMARK)
