"""One run of Table 2.1: meta-train on episodes, keep the weights that validate best, and score the test classes."""

from dataclasses import dataclass

import torch

from common.data import Data, ImageSet
from common.harness import Run
from common.meta.double_mnist import double_mnist
from common.meta.episodes import Episodes, Shape, class_members
from common.meta.learners import Learner, Maml, Matching, Prototypical
from common.meta.networks import conv4, conv4_classifier
from common.meta.optimization import Descent, Schedule
from common.meta.penalties import Penalty

WAYS, TEST_QUERIES = 5, 15
PIXELS_A_TEST_BATCH = 2**21


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are those of torchmeta's examples, which give no length: that is ours."""

    dataset: str
    learner: str
    shots: int
    side: int
    width: int = 64
    tasks: int = 16
    queries: int = 15
    training_ways: int = WAYS  # metric learners may train on more, as Snell et al. (2017) do
    schedule: Schedule = Schedule(steps=10_000, lr=1e-3, final_lr=1e-3)  # noqa: RUF009 (it is frozen)
    validation_tasks: int = 600
    test_tasks: int = 2000
    rotated_splits: tuple[str, ...] = ("train", "val", "test")  # of Omniglot
    numbers_a_class: int = 1000  # of Double MNIST
    penalty: str | None = None
    dropout: float = 0.0
    weight_decay: float = 0.0


def run(run: Run[Settings]) -> dict[str, float]:
    settings, device = run.settings, run.device
    shape = Shape(settings.training_ways, settings.shots, settings.queries)
    training = Episodes(split_of(run.data[0], "train", settings), shape, device)
    validation, test = (
        Episodes(
            split_of(run.data[0], split, settings, brief=run.dry_run), Shape(WAYS, settings.shots, TEST_QUERIES), device
        )
        for split in ("val", "test")
    )
    learner = build_learner(settings, channels=training.images.shape[1])
    model = learner.model.to(device)
    penalty = Penalty(settings.penalty, seed=run.seed, ways=shape.ways)
    descent = Descent(model.parameters(), settings.schedule, settings.weight_decay)
    generator = torch.Generator(device).manual_seed(run.seed)

    def step(_: int) -> torch.Tensor:
        batch = training.draw(1 if run.dry_run else settings.tasks, generator)
        loss, features = learner.loss(training.images[batch], shape)
        descent.step(loss + penalty(features))
        return loss

    def accuracy(episodes: Episodes, tasks: int) -> float:
        """Every variant of a seed meets the same episodes, every time."""
        drawn = episodes.draw(1 if run.dry_run else tasks, torch.Generator(device).manual_seed(run.seed))
        return learner.accuracy(
            episodes, drawn.split(max(1, PIXELS_A_TEST_BATCH // drawn.shape[1] // settings.side**2))
        )

    run.fit(
        step,
        steps=settings.schedule.steps,
        state={"model": model, "regularizer": penalty.regularizer, "generator": generator, **descent.state},
        validate=lambda: accuracy(validation, settings.validation_tasks),
        keep_best=model,
    )
    return {"accuracy": accuracy(test, settings.test_tasks)}


def build_learner(settings: Settings, *, channels: int) -> Learner:
    if settings.learner == "MAML":
        return Maml(conv4_classifier(channels, settings.width, settings.side, WAYS))
    encoder = conv4(channels, settings.width, dropout=settings.dropout)
    return Matching(encoder) if settings.learner == "matching" else Prototypical(encoder)


def split_of(data: Data, split: str, settings: Settings, *, brief: bool = False) -> ImageSet:
    """A `brief` split has the images of one episode, which is all that a dry run scores."""
    if settings.dataset == "Double MNIST":
        digits = data["train"].join(data["test"])
        images = double_mnist(digits, split, per_class=settings.numbers_a_class, side=settings.side)
    elif settings.dataset == "Omniglot" and split in settings.rotated_splits:
        images = with_rotations(data[split])
    else:
        images = data[split]
    if brief:
        kept = class_members(images.labels)[:WAYS, : settings.shots + TEST_QUERIES]
        return images.take(kept[kept >= 0])
    return images


def with_rotations(split: ImageSet) -> ImageSet:
    """Each quarter turn of a character is a class of its own."""
    turns = range(4)
    return ImageSet(
        torch.cat([split.images.rot90(turn, (2, 3)) for turn in turns]),
        torch.cat([split.labels + turn * len(split.class_names) for turn in turns]),
        tuple(f"{name} at {90 * turn}" for turn in turns for name in split.class_names),
    )
