"""Reptile (Nichol et al., 2018), with the paper's weighted meta-step."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from uniform_prior._support.argument_types import LabelList
from uniform_prior._support.checks import is_count, is_integer, is_number, require, require_state
from uniform_prior._support.distributed import average_over_ranks, from_first_rank, rank, world_size
from uniform_prior._support.labels import NO_LABEL, as_labels
from uniform_prior._support.precision import lent_for_training
from uniform_prior._support.randomness import generator_from, permutation
from uniform_prior.features.rows import precise

FORMAT_VERSION = 1


class Reptile:
    """Meta-trains a classifier in place, so that it learns new tasks from few examples.

    Each `step` fine-tunes the model on each task of a batch, always from the same weights, and then moves it towards
    the mean of those fine-tuned "learners" (Nichol et al., 2018). The tasks may be the sampler's, or labelled ones.

    Under `torchrun` the meta-batch is all ranks' batches together. Every rank creates it and calls `step` equally
    often, on a model that is not wrapped in DDP; all start from the first rank's weights and stay identical.

    A step that fails, or gives weights that are not finite, raises an error and leaves the model and the optimizer as
    they were. Learners run under bfloat16 autocast, but in float32 under float16 autocast, having no `GradScaler`.

    Args:
        model: Returns logits. It runs in whichever of train and eval mode it is in. Half-precision weights learn in
            float32, and are rounded after each meta-step.
        optimizer: The learners'. Its state persists from task to task. The default is Adam at 1e-3 without momentum.
        inner_steps: A learner's steps on one task.
        inner_batch: Images in each of them.
        step_size: How far the model moves towards the learners' mean.
        total_steps: If given, the step size falls linearly to 0 over this many meta-steps.
        regularizer: Its `regularizer()` is added to each inner loss, such as a `UniformityRegularizer` on a layer.
        seed: The seed of the order in which learners see their images.

    Examples:
        >>> import torch
        >>> from uniform_prior import Reptile
        >>> model = torch.nn.Linear(16, 3)
        >>> reptile = Reptile(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
        >>> inputs, targets = torch.randn(4, 6, 16), torch.arange(3).repeat(4, 2)  # 4 tasks of 6 examples
        >>> loss = reptile.step({"train": (inputs, targets)})  # or a batch of DivergentTaskSampler
        >>> new_task = torch.randn(3, 16)
        >>> with reptile.adapted(new_task, torch.tensor([2, 0, 1])) as tuned:
        ...     print(tuned(new_task).argmax(1))
        tensor([2, 0, 1])
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        inner_steps: int = 5,
        inner_batch: int = 10,
        step_size: float = 1.0,
        total_steps: int | None = None,
        regularizer: Callable[[], Tensor] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, nn.parallel.DistributedDataParallel):
            raise TypeError(f"model must be a plain nn.Module, not a {type(model).__name__}: Reptile joins the ranks.")
        require(is_count(inner_steps), "inner_steps", inner_steps, "a positive integer")
        require(is_count(inner_batch), "inner_batch", inner_batch, "a positive integer")
        require(is_number(step_size) and 0 < step_size <= 1, "step_size", step_size, "above 0 and at most 1")
        require(total_steps is None or is_count(total_steps), "total_steps", total_steps, "a positive integer or None")
        require(regularizer is None or callable(regularizer), "regularizer", regularizer, "callable or None")
        require(is_integer(seed), "seed", seed, "an integer")
        self.model, self.regularizer = model, regularizer
        self.optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.0, 0.999))
        self._inner_steps, self._inner_batch = inner_steps, inner_batch
        self._step_size, self._total_steps = step_size, total_steps
        self._seed, self._steps = int(seed), 0
        if world_size() > 1:
            self._assign(from_first_rank(self._weights()))

    @property
    def step_size(self) -> float:
        """The step size of the next meta-step. It falls over time if `total_steps` was given."""
        return self._step_size * (1 if self._total_steps is None else 1 - self._steps / self._total_steps)

    def step(self, batch: Mapping[str, Any]) -> Tensor:
        """One meta-step on `batch["train"]`, weighted by `batch["value"]` if there is one.

        Returns:
            The mean cross-entropy of this rank's learners.
        """
        if self._steps == self._total_steps:
            raise RuntimeError(f"All {self._total_steps} meta-steps are taken. Raise total_steps to train for longer.")
        _refuse_inference_mode("step")
        start = self._weights()
        try:
            inputs, targets, values = _unpack(batch)
        except (TypeError, ValueError):
            _task_counts(0, start.device)  # or the other ranks would wait for this one
            raise
        first_task = self._first_task(len(inputs), start.device)
        weighted_change, losses = torch.zeros_like(start), []
        with self._undone_on_error(), lent_for_training(self._tensors(), self.optimizer):
            for task, (images, labels, value) in enumerate(zip(inputs, targets, values, strict=True), first_task):
                order = generator_from(self._seed, self._steps, task)
                batches = mini_batches(len(labels), self._inner_batch, self._inner_steps, order)
                losses.append(self._learn(images, labels, batches, self.regularizer))
                weighted_change += float(value) * self._change_since(start)
                self._assign(start)
            self._assign(start + self.step_size * _weighted_mean(weighted_change, values))
        self._share_optimizer_state()
        self._steps += 1
        return torch.stack(losses).mean()

    @contextmanager
    def adapted(
        self, inputs: Tensor, targets: LabelList, *, steps: int = 50, batch_size: int = 5
    ) -> Iterator[nn.Module]:
        """A context manager that gives the model, fine-tuned on one task without the regularizer.

        Score the task's queries inside it. Afterwards the model and the optimizer are as before. Integer `targets` name
        the logits' columns. Strings get theirs in sorted order.
        """
        require(is_count(steps), "steps", steps, "a positive integer")
        require(is_count(batch_size), "batch_size", batch_size, "a positive integer")
        _refuse_inference_mode("adapted")
        _, (labels,), _ = _unpack({"train": (inputs[None], _columns_of(targets, len(inputs))[None])})
        start, restore = self._weights(), self._snapshot()
        try:
            with getattr(self.regularizer, "paused", nullcontext)():
                batches = mini_batches(len(labels), batch_size, steps, generator_from(self._seed, "adapted"))
                with lent_for_training(self._tensors(), self.optimizer):
                    self._learn(inputs, labels, batches, None)
                _require_finite(self._change_since(start), "the model was not fine-tuned")
                yield self.model
        finally:
            restore()

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, the seed and the count of steps. The model and the regularizer have their own."""
        optimizer = self.optimizer.state_dict()
        return {"version": FORMAT_VERSION, "seed": self._seed, "steps": self._steps, "optimizer": optimizer}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from what `state_dict()` returned."""
        require_state(state, like=self.state_dict(), owner="Reptile")
        if self._total_steps is not None and state["steps"] > self._total_steps:
            raise ValueError(f"The saved run took {state['steps']} meta-steps. Raise total_steps above that.")
        with lent_for_training(self._tensors(), self.optimizer):  # it casts a state to its weights' type
            self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self._seed, self._steps = state["seed"], state["steps"]

    @torch.enable_grad()
    def _learn(self, images: Tensor, labels: Tensor, batches: Tensor, extra: Callable[[], Tensor] | None) -> Tensor:
        """Trains the learner on one task. Returns its mean loss."""
        self._check_optimizer()
        like, losses, classes = self._tensors()[0], [], int(labels.max()) + 1
        images = images.to(like.device, like.dtype if images.is_floating_point() else images.dtype)
        labels = labels.to(like.device)
        for rows in batches.to(like.device):
            torch.clear_autocast_cache()  # or autocast goes on serving its copies of the first weights
            logits = self.model(images[rows])
            penalty = None if extra is None else extra()  # first, so that an error leaves the regularizer no pass
            _check_logits(logits, classes, self.model)
            loss = _learner_loss(logits, labels[rows])
            self.optimizer.zero_grad()
            (loss if penalty is None else loss + penalty).backward()
            self.optimizer.step()
            losses.append(loss.detach())
        self.optimizer.zero_grad()
        return torch.stack(losses).mean()

    def _check_optimizer(self) -> None:
        trained = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        if not trained <= set(self.model.parameters()):
            raise ValueError(
                "The optimizer holds parameters that the model does not, as after replacing a head. "
                "Create Reptile and its optimizer from the finished model."
            )

    def _tensors(self) -> list[Tensor]:
        """What a learner changes: running statistics are averaged just as weights are."""
        return [tensor for tensor in (*self.model.parameters(), *self.model.buffers()) if tensor.is_floating_point()]

    def _weights(self) -> Tensor:
        # Widened first: under autocast, cat refuses half precision of the other kind.
        return torch.cat([precise(tensor.detach().flatten()) for tensor in self._tensors()])

    def _change_since(self, start: Tensor) -> Tensor:
        end = self._weights()
        return torch.where(end == start, 0, end - start)  # a mask's -inf has not changed

    @torch.no_grad()
    def _assign(self, weights: Tensor) -> None:
        tensors = self._tensors()
        for tensor, part in zip(tensors, weights.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    def _snapshot(self) -> Callable[[], None]:
        """Returns the function that puts the model and the optimizer back as they are now."""
        tensors = [(tensor, tensor.detach().clone()) for tensor in (*self.model.parameters(), *self.model.buffers())]
        states = {parameter: copy.deepcopy(state) for parameter, state in self.optimizer.state.items()}
        modes = [(module, module.training) for module in self.model.modules()]

        def restore() -> None:
            for module, training in modes:
                module.training = training
            for tensor, saved in tensors:
                tensor.detach().copy_(saved)
            self.optimizer.state.clear()
            self.optimizer.state.update(states)
            torch.clear_autocast_cache()

        return restore

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        restore = self._snapshot()
        try:
            yield
        except BaseException:
            restore()
            getattr(self.regularizer, "discard", lambda: None)()
            raise

    def _first_task(self, tasks: int, device: torch.device) -> int:
        """Where this rank's tasks begin in the meta-batch."""
        counts = _task_counts(tasks, device)
        if 0 in counts:
            raise ValueError(f"Another rank, {counts.index(0)}, got a bad batch: see its error.")
        if self.regularizer is not None and len(set(counts)) > 1:
            raise ValueError(
                f"The ranks have {counts} tasks, but they train the regularizer together at every inner step. "
                "Give every rank the same number."
            )
        return sum(counts[: rank()])

    def _share_optimizer_state(self) -> None:
        """So that any one rank's checkpoint resumes them all."""
        if world_size() == 1:
            return
        for parameter in (parameter for group in self.optimizer.param_groups for parameter in group["params"]):
            for _, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                if isinstance(value, Tensor) and value.is_floating_point():
                    value.copy_(average_over_ranks(value.to(parameter.device).contiguous()))


def mini_batches(images: int, size: int, steps: int, generator: torch.Generator) -> Tensor:
    """(steps, size) rows. As in Reptile's own code, they run through one shuffle of the images after another."""
    shuffles = [permutation(images, generator) for _ in range(-(-steps * size // images))]
    return torch.cat(shuffles)[: steps * size].view(steps, size)


def _task_counts(tasks: int, device: torch.device) -> list[int]:
    """Of every rank."""
    if world_size() == 1:
        return [tasks]
    counts = torch.zeros(world_size(), dtype=torch.int64, device=device)
    counts[rank()] = tasks
    dist.all_reduce(counts)
    return counts.tolist()


def _learner_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 6: the learner ψ learns the teacher's labels."""
    return F.cross_entropy(logits, labels)


def _weighted_mean(weighted_change: Tensor, values: Tensor) -> Tensor:
    """Eq. 10, less θ: the mean of ψ - θ over the tasks of all ranks, with their values normalised to sum to 1.

    With equal values it is Eq. 7, Reptile's own mean.
    """
    sums = average_over_ranks(torch.cat([weighted_change, values.sum().to(weighted_change).view(1)]))
    _require_finite(sums, "the meta-step was not taken")
    return sums[:-1] / sums[-1]


def _require_finite(change: Tensor, consequence: str) -> None:
    if not change.isfinite().all():
        raise FloatingPointError(
            f"A learner's weights became NaN or infinite, so {consequence}. "
            "Check the images, or lower the optimizer's rate."
        )


def _refuse_inference_mode(call: str) -> None:
    if torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{call} needs gradients, which inference_mode forbids. Use torch.no_grad(), or in Lightning "
            "Trainer(inference_mode=False)."
        )


def _columns_of(targets: Any, rows: int) -> Tensor:
    found = as_labels(targets, rows, "targets")
    if (found.numbers == NO_LABEL).any():
        raise ValueError("Targets must be strings, or integer classes counted from 0. Leave out images that have none.")
    named = any(isinstance(name, str) for name in found.classes)
    return found.numbers if named else torch.tensor(found.classes, device="cpu")[found.numbers]


def _unpack(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    train = batch.get("train") if isinstance(batch, Mapping) else None
    if not isinstance(train, tuple | list) or len(train) != 2 or not all(isinstance(part, Tensor) for part in train):
        raise TypeError(
            'A batch must be {"train": (inputs, targets)}, as BatchMetaDataLoader gives it, or a DataLoader with '
            "collate_fn=tasks.collate."
        )
    inputs, targets = train
    if targets.dim() != 2 or inputs.shape[:2] != targets.shape or not targets.numel():
        raise ValueError(
            "Expected inputs (tasks, images, ...) and targets (tasks, images), neither empty, but got "
            f"{tuple(inputs.shape)} and {tuple(targets.shape)}."
        )
    if targets.is_floating_point() or targets.min() < 0:
        raise ValueError("Targets must be integer classes counted from 0.")
    values = torch.as_tensor(batch.get("value", torch.ones(len(targets), dtype=torch.float32)), device="cpu").flatten()
    if len(values) != len(targets) or not (values.isfinite() & (values > 0)).all():
        raise ValueError(f"Expected a positive value for each of {len(targets)} tasks, but got {values.tolist()}.")
    return inputs, targets.long(), values


def _check_logits(logits: object, classes: int, model: nn.Module) -> None:
    width = logits.shape[1] if isinstance(logits, Tensor) and logits.dim() == 2 else 0
    # A task may leave some classes of a head unused, but an encoder's features are no logits.
    heads = (module for module in model.modules() if getattr(module, "out_features", None) == width)
    if width < classes or (width > classes and next(heads, None) is None):
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(
            f"The task has {classes} classes, but the model returned {found}. Give it a linear head of width {classes}."
        )
