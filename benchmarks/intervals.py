"""Coverage of the 90% intervals, of single probabilities and of aggregates, in simulation."""

from benchmarks.output import show
from tests.support.coverage import TRUTHS, aggregate_coverage, far_out_coverage, probability_coverage

if __name__ == "__main__":
    show(["truth", "coverage", "mean width"], [[truth, *probability_coverage(truth)] for truth in TRUTHS])
    sizes = (300, 3000, 30_000)
    rows = [
        [truth, size, *found]
        for truth in TRUTHS
        for size, found in zip(sizes, aggregate_coverage(truth, sizes, 400), strict=True)
    ]
    show(["truth", "reports in the group", "coverage", "with a tenth labelled"], rows)
    rows = [[n, sd, far_out_coverage(1000, n, spread=sd)] for n in (0, 3, 30) for sd in (0.5, 1.5, 3)]
    show(["groups beside the one that is far out", "SD of log odds", "its coverage with 30 labels"], rows)
