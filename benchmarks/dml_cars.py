"""Table 3 and section 4.6 of Uniform Priors on cars: retrieval among classes that training never saw."""

from dataclasses import replace

from common.dml.settings import BASELINE, REGULARIZED
from common.dml.table import CPU, INCEPTION, SCHEDULED, benchmark
from common.harness import main

BENCHMARK = benchmark(
    name="dml_cars",
    subject="Cars196",
    data_set="cars196",
    cpu=replace(CPU, stored_size=(96, 128), size=(96, 128), batch=40),
    # Figures that could not be read from the paper's text are left out.
    paper={
        (SCHEDULED, REGULARIZED): {"recall@1": 84.0, "nmi": 71.3},
        (INCEPTION, BASELINE): {"recall@1": 84.1},
        (INCEPTION, REGULARIZED): {"recall@1": 85.8, "nmi": 72.2},
    },
)

if __name__ == "__main__":
    main(BENCHMARK)
