"""Notices how a training loop treats the layers that keep running statistics.

A hook on each such layer notes the circumstances of its calls, and each optimizer step judges them.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from normlab.diagnosis import Finding
from normlab.diagnosis.measuring.norms import Norm
from normlab.tracking import messages

# A GAN freezes one of its networks for a step at a time, so a state must last for this many to count.
STEPS_TO_BE_SURE = 3
# One forward pass without a backward pass may be a batch that was skipped, or a look at the output's shape.
PASSES_TO_BE_SURE = 2


class LayerWatch:
    """The forward hook of one layer."""

    def __init__(self, norm: Norm, model: nn.Module, *, counts_passes: bool) -> None:
        self.norm = norm
        # A layer without parameters is frozen along with the module that holds it.
        holder = model.get_submodule(norm.name.rpartition(".")[0])
        self._parameters = list(norm.module.parameters()) or list(holder.parameters())
        self._first_momentum = getattr(norm.module, "momentum", None)
        self._counts_passes = counts_passes
        self._last_activity = self._activity(calls=0)
        self.calls = 0
        self.awaiting_backward = 0
        self.ran_without_gradients = False
        self.ran_in_backward = False
        self.steps_frozen_but_updating = 0

    def __call__(self, module: nn.Module, args: object, output: object) -> None:
        # The copies that `diagnose` and `recalibrate` run share this hook, and are in eval mode.
        if not module.training or not self.is_updating():
            return
        if torch.compiler.is_compiling():
            # In a healthy step this does nothing, so the compiled graph is the same with it and without.
            if not torch.is_grad_enabled():
                self._note_call_without_gradients()
            return

        self.calls += 1
        if torch._C._current_graph_task_id() != -1:
            self.ran_in_backward = True
        elif not torch.is_grad_enabled():
            # A reentrant checkpoint's first pass has none either. It runs inside an autograd function.
            if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
                self._note_call_without_gradients()
        elif (
            self._counts_passes
            and isinstance(output, Tensor)
            and output.grad_fn is not None
            and not self._is_recalibrating()
        ):
            self.awaiting_backward += 1
            output.grad_fn.register_prehook(self._note_backward)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, pickled or not, gets a hook that does nothing, and needs no normlab."""
        return getattr, (nullcontext, "__exit__")

    def is_frozen(self) -> bool:
        return bool(self._parameters) and not any(each.requires_grad for each in self._parameters)

    def is_updating(self) -> bool:
        module = self.norm.module
        is_tracking = module.training and getattr(module, "track_running_stats", True)
        return bool(
            is_tracking and getattr(module, "momentum", 0) != 0 and not getattr(module, "frozen", False)
        )

    def has_updated(self) -> bool:
        """Since this was last asked."""
        before, self._last_activity = self._last_activity, self._activity(self.calls)
        return before != self._last_activity and self.is_updating()

    def _activity(self, calls: int) -> tuple[int, int]:
        """A compiled layer's calls are not counted, but they raise the version of its counter."""
        counter = self.norm.tensor("num_batches_tracked")
        return calls, 0 if counter is None or counter.is_inference() else counter._version

    def _is_recalibrating(self) -> bool:
        """Weight averaging ends with passes that train nothing, and sets the momentum to None for them."""
        return getattr(self.norm.module, "momentum", None) is None and bool(self._first_momentum)

    def _note_call_without_gradients(self) -> None:
        if not self._is_recalibrating() and not self.is_frozen():
            self.ran_without_gradients = True

    def _note_backward(self, _: object) -> None:
        self.awaiting_backward -= 1


class Watcher:
    def __init__(
        self,
        model: nn.Module,
        norms: Sequence[Norm],
        on_step: Callable[[], None],
        report: Callable[[Finding], None],
    ) -> None:
        """`on_step` is called after each step of an optimizer that holds some of the model's parameters."""
        self._model, self._on_step, self._report = model, on_step, report
        stateful = [norm for norm in norms if norm.has_running_statistics]
        # The first layer that learns stands for all in counting passes, which costs a hook in each.
        first = next((n for n in stateful if any(each.requires_grad for each in n.module.parameters())), None)
        self._layers = [LayerWatch(norm, model, counts_passes=norm is first) for norm in stateful]
        self._has_dropout = any(isinstance(each, _DropoutNd) and each.p for each in model.modules())
        self._has_fresh_statistics = any(map(_is_fresh, stateful))
        self._owns: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._has_trained = False
        self._steps_in_eval_mode = 0
        self._seen_calls = 0

        self._hooks = ExitStack()
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
        for layer in self._layers:
            if not isinstance(layer.norm.module, torch.jit.ScriptModule):  # It takes no hooks.
                self._hooks.enter_context(layer.norm.module.register_forward_hook(layer))

    def stop(self) -> None:
        self._hooks.close()

    def has_optimizer(self) -> bool:
        """Whether it sees the model's updates."""
        return any(self._owns.values())

    def has_new_calls(self) -> bool:
        """Whether statistics may have changed since this was last asked."""
        before, self._seen_calls = self._seen_calls, sum(layer.calls for layer in self._layers)
        return before != self._seen_calls

    def judge_calls(self, step: int) -> None:
        if twice := [layer.norm.name for layer in self._layers if layer.ran_in_backward]:
            self._report(messages.updated_twice(twice, step))
        if idle := [layer.norm.name for layer in self._layers if layer.ran_without_gradients]:
            self._report(messages.updated_without_training(idle, step))
        for layer in self._layers if twice or idle else ():
            layer.ran_in_backward = layer.ran_without_gradients = False

    def judge_passes(self, step: int) -> None:
        """When none is under way. With several optimizers, as in a GAN, one network feeds another's step."""
        for layer in self._layers:
            if layer.awaiting_backward >= PASSES_TO_BE_SURE and len(self._owns) == 1:
                self._report(messages.updated_without_training([layer.norm.name], step))
            layer.awaiting_backward = 0

    def judge_step(self, step: int) -> None:
        self.judge_passes(step)
        for layer in self._layers:
            is_drifting = layer.is_frozen() and layer.has_updated()
            layer.steps_frozen_but_updating = layer.steps_frozen_but_updating + 1 if is_drifting else 0
        if any(layer.steps_frozen_but_updating == STEPS_TO_BE_SURE for layer in self._layers):
            drifting = [layer.norm.name for layer in self._layers if layer.steps_frozen_but_updating]
            self._report(messages.frozen_but_updating(drifting, step))

        if self._model.training or any(module.training for module in self._model.modules()):
            self._has_trained, self._steps_in_eval_mode = True, 0
            return
        self._steps_in_eval_mode += 1
        if self._steps_in_eval_mode == STEPS_TO_BE_SURE:
            self._judge_eval_mode(step)

    def _judge_eval_mode(self, step: int) -> None:
        """Fine-tuning in eval mode from the first step on is a method, unless there are no statistics yet."""
        learning = [layer.norm.name for layer in self._layers if not layer.is_frozen()]
        fell_back = self._has_trained and (learning or self._has_dropout)
        if fell_back or (learning and self._has_fresh_statistics):
            self._report(messages.training_in_eval_mode(learning, step))

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if optimizer not in self._owns:
            ours = set(map(id, self._model.parameters()))
            held = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
            self._owns[optimizer] = not ours.isdisjoint(held)
        if self._owns[optimizer]:
            self._on_step()


def _is_fresh(norm: Norm) -> bool:
    """Whether it has never seen data. Old checkpoints have no counter that would say so."""
    variance = norm.tensor("running_var")
    return type(variance) is Tensor and not variance.is_meta and bool((variance == 1).all())
