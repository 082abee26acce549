"""Everything on which a result depends."""

from dataclasses import dataclass

from common.harness.jobs import added_setting

WAYS = 5
META_BATCH = 5
OMNIGLOT, MINI_IMAGENET = "Omniglot", "mini-ImageNet"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are those of the `paper` scale.

    Attributes:
        method: "none", "search", "default", "random labels", "fixed labels", "umtra", "supervised" or "warm adam".
            "search" is the paper's with balanced labels, and "default" is `DivergentSearch()`.
        tasks: Of pre-training, the same for every method.
        train_shots: Images a class in a supervised or UMTRA task.
        pool_size: Images in one search.
        kept_shots: Of these, how many a class the learner gets; None gives it the whole batch. Random labels follow it.
        evaluation_batch: In 5-shot fine-tuning. 1-shot always takes 5.
        queries: A class in each evaluation task. They are classified five at a time, one of each class.
        curve_tasks: Evaluation tasks for each point of the curve; 0 draws none.
        splits: "validate" scores the validation classes and no others. "test" trains on the training classes and
            scores them and the test classes. "paper" adds the validation classes to whichever the paper does.
    """

    dataset: str
    side: int
    method: str = "none"
    tasks: int = 500_000
    train_shots: int
    inner_steps: int
    pool_size: int
    kept_shots: int | None
    search_steps: int = 20
    quality: bool = True
    balanced: bool = True
    new_head: bool = True
    anchors: bool = added_setting(False)
    whiten: bool = added_setting(True)
    views: int = added_setting(1)
    evaluation_tasks: int = 10_000
    evaluation_steps: int = 50
    evaluation_batch: int
    queries: int = 1
    transductive: bool = True
    curve_tasks: int = 500
    splits: str = "paper"


PROTOCOLS = {
    OMNIGLOT: Settings(
        dataset="omniglot", side=28, train_shots=10, inner_steps=5, pool_size=90, kept_shots=10, evaluation_batch=5
    ),
    MINI_IMAGENET: Settings(
        dataset="mini_imagenet", side=84, train_shots=15, inner_steps=8, pool_size=20, kept_shots=None,
        evaluation_batch=15,
    ),
}  # fmt: skip
