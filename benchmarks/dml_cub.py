"""Table 3 and section 4.6 of Uniform Priors on birds: retrieval among classes that training never saw."""

from dataclasses import replace

from common.dml.settings import BASELINE, REGULARIZED
from common.dml.table import CPU, INCEPTION, SCHEDULED, benchmark
from common.harness import main

BENCHMARK = benchmark(
    name="dml_cub",
    title="Deep metric learning, by default on CUB-200",
    data_set="cub",
    cpu=replace(CPU, stored_size=(128, 128), size=(128, 128), batch=32),
    inception_speedup=5,  # at ResNet-18's rate, training lowers its validation score
    paper_steps=7800,  # 150 epochs of 5,864 images, in whole batches of 112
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
