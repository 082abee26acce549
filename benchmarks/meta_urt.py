"""Table 2.2 of Uniform Priors: the URT layer over frozen per-domain backbones, with and without the regularizer."""

import argparse
from collections.abc import Iterator
from typing import Any

from common.harness import Benchmark, Cell, Claim, Options, main
from common.meta.backbones import Backbone
from common.meta.domains import IMAGES_A_CLASS, META_DATASET_SEEN, META_DATASET_UNSEEN, find_meta_dataset, load_domains
from common.meta.optimization import Schedule
from common.meta.ranks import draw_domains
from common.meta.universal import Settings, run
from common.optional_data import present, try_loading
from common.own_weight import with_weight_flag

SEEN, UNSEEN = ["mini_imagenet", "omniglot", "cub", "cifar_fs"], ["cars196", "mnist", "cifar10"]

VARIANTS: dict[str, dict[str, Any]] = {
    "URT": {},
    "URT + UR": {"penalty": "uniformity"},
    "concatenation": {"attention": False},
}

SCALES: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": {
        "backbone": Backbone(conv4_width=64, side=32, schedule=Schedule(steps=2000, lr=3e-3), validation_episodes=30),
        "trained_twice_as_long": ("mini_imagenet",),
        "schedule": Schedule(steps=2000, lr=1e-2),
        "validation_episodes": 30,
        "test_episodes": 200,
    },
    "smoke": {
        "backbone": Backbone(
            conv4_width=8, side=16, batch=16, schedule=Schedule(steps=30, lr=1e-2), validation_episodes=2
        ),
        "key_width": 8,
        "schedule": Schedule(steps=4, lr=1e-2),
        "validation_episodes": 1,
        "test_episodes": 4,
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "each the name of a known set under --data, or the path of class folders or Meta-Dataset records"
    parser.add_argument("--seen", nargs="+", metavar="SET", help=f"domains that get a backbone and train URT, {kinds}")
    default = "without either flag, the paper scale looks for Meta-Dataset in --data or in its folder meta_dataset"
    parser.add_argument("--unseen", nargs="+", metavar="SET", help=f"domains that are only tested; {default}")


def sources(options: Options, side: int) -> tuple[list[str], list[str]]:
    """Those asked for; or else Meta-Dataset, at paper scale and where --data holds it; or else the small sets."""

    def at_hand(names: list[str]) -> list[str]:
        return list(present(names, options, size=side, channels=3))

    if options.seen or options.unseen:
        return options.seen or at_hand(SEEN), options.unseen or []
    if options.scale == "paper" and (found := try_loading("Meta-Dataset", options, find_meta_dataset)):
        return found
    return at_hand(SEEN), at_hand(UNSEEN)


def cells(options: Options) -> Iterator[Cell]:
    backbone = SCALES[options.scale].get("backbone", Backbone())
    domains = load_domains(*sources(options, backbone.side), options.data, backbone.side)
    seen, unseen = (tuple(domain.name for domain in domains if domain.seen == kind) for kind in (True, False))
    if not seen:
        return
    settings = Settings(seen=seen, unseen=unseen, **SCALES[options.scale])
    is_meta_dataset = (set(seen), set(unseen)) == (set(META_DATASET_SEEN), set(META_DATASET_UNSEEN))
    network = f"Conv-4 with {backbone.conv4_width} channels" if backbone.conv4_width else "ResNet-18"
    departures = [] if is_meta_dataset else ["not Meta-Dataset, so only differences compare with the paper"]
    longer = "".join(f" (twice that for {name})" for name in settings.trained_twice_as_long if name in seen)
    departures += [
        f"all seeds share the backbones: {network}, {backbone.side} px, {backbone.schedule.steps:,} steps{longer}",
        f"{settings.schedule.steps:,} training episodes, and {settings.test_episodes} test episodes a domain",
        f"at most {IMAGES_A_CLASS} images a class, and no class hierarchy in episodes",
    ]
    yield Cell(
        name="Meta-Dataset" if is_meta_dataset else f"{len(seen)} seen and {len(unseen)} unseen domains",
        stands_for="Meta-Dataset",
        data=domains,
        settings=settings,
        variants=VARIANTS,
        departures="; ".join(departures),
    )


METRICS = {
    "accuracy": "Accuracy over all domains (%)",
    "seen": "Accuracy over seen domains (%)",
    "unseen": "Accuracy over unseen domains (%)",
}
QUESTIONS = {"accuracy": "Does the regularizer raise URT's few-shot accuracy across domains?"}

BENCHMARK = Benchmark(
    name="meta_urt",
    title="Few-shot learning across domains: URT with uniformity regularization (UR)",
    cells=cells,
    run=run,
    metrics=METRICS,
    # Means of the paper's figures by domain. Most of plain URT's are missing from our copy of it.
    paper={("Meta-Dataset", "URT + UR"): {"accuracy": 75.77, "seen": 78.78, "unseen": 63.75}},
    claims=[Claim("Table 2.2", "Meta-Dataset", "URT + UR", "URT", m, question=QUESTIONS.get(m, "")) for m in METRICS],
    add_arguments=add_arguments,
    figures=draw_domains,
    captions={"domains": "A chart of each variant's accuracy on every seen and unseen domain"},
)
BENCHMARK = with_weight_flag(BENCHMARK)

if __name__ == "__main__":
    main(BENCHMARK)
