"""One optimizer step: micro-batches, DDP, loss scaling for fp16, and the guard against non-finite updates."""

import math
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from cbm_core.batch import Batch
from cbm_core.config import RunConfig
from cbm_core.models.contract import check_losses
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Method
from cbm_core.ranks import Ranks
from cbm_core.storage.files import json_digest
from cbm_core.training.averaging import AveragedWeights
from cbm_core.training.compiling import CompiledMethod
from cbm_core.training.optimization import create_optimizer, parameter_groups

MOST_STEPS_QUEUED = 3
LOSS_SCALE_KEY = ".loss_scale"  # in a checkpoint's optimizer state. No parameter's name starts with a dot
INITIAL_LOSS_SCALE = 2.0**14
STEPS_BEFORE_GROWTH = 2000  # the loss scale doubles after this many steps without an overflow


class LossScale:
    """Dynamic loss scaling for fp16: a factor on the loss that keeps small gradients from rounding to zero.

    Unlike that of PyTorch's GradScaler, its state can be saved without waiting for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.tensor(INITIAL_LOSS_SCALE, device=device)
        self.good_steps = torch.zeros((), device=device)  # since the scale last changed

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint must hold."""
        return {"scale": self.scale, "good_steps": self.good_steps}

    def unscale(self, gradients: list[Tensor]) -> None:
        """Divide `gradients` by the scale, in place."""
        torch._foreach_mul_(gradients, 1 / self.scale)

    def update(self, has_overflowed: Tensor) -> Tensor:
        """Halve the scale if this step `has_overflowed`, or double it after many steps that have not.

        Return whether the scale has fallen below 1. The gradients then overflow even unscaled: training has diverged.
        """
        self.good_steps.add_(1).masked_fill_(has_overflowed, 0)
        grows = self.good_steps >= STEPS_BEFORE_GROWTH
        self.good_steps.masked_fill_(grows, 0)
        self.scale.mul_(torch.where(has_overflowed, 0.5, 1.0 + grows))
        return self.scale < 1


class Stepper:
    """Takes a method's optimizer steps, and owns its optimizer.

    Args:
        method: The method to train. It must be on the rank's device.
        config: The stage's config.
        ranks: This worker's place among all workers.
        has_fixed_rows: Whether all training images have the same number of annotation rows. This decides how much of
            the method `compile=true` can compile.

    Attributes:
        non_finite: A flag that is set for good once a loss or gradient is not finite. The optimizer then skips every
            update. It is a tensor on the device, so that a step never waits to read it.
        ema: The moving average of the weights, if `ema_decay` is set.
    """

    def __init__(self, method: Method[Any], config: RunConfig, ranks: Ranks, has_fixed_rows: bool = False) -> None:
        self.method = method
        self.config = config
        self.ranks = ranks
        compiles = config.compile and method.can_compile
        self._compiled = CompiledMethod(method, config, ranks, has_fixed_rows) if compiles else None
        self.parameters = {name: parameter for name, parameter in method.named_parameters() if parameter.requires_grad}
        self.optimizer = create_optimizer(parameter_groups(method, config.optimizer), config.optimizer)
        statistics = {
            name: buffer for name, buffer in method.named_buffers() if name.endswith(("running_mean", "running_var"))
        }
        self.ema = AveragedWeights({**self.parameters, **statistics}, config.ema_decay) if config.ema_decay else None
        self.non_finite = torch.zeros((), device=ranks.device)
        self.optimizer.found_inf = self.non_finite  # type: ignore[attr-defined]
        encoders = [module for module in method.modules() if isinstance(module, Encoder)]
        in_fp16 = any(encoder.precision == "fp16" and not encoder.is_frozen for encoder in encoders)
        self.loss_scale = LossScale(ranks.device) if in_fp16 else None
        if self.loss_scale and config.optimizer.name == "sgd" and config.optimizer.momentum:
            # Fused SGD would leave the momentum uninitialised if it skipped the first step.
            for parameter in self.parameters.values():
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self._model: nn.Module | None = None
        self._copy_stream = torch.cuda.Stream(ranks.device) if ranks.device.type == "cuda" else None
        self._queued: deque[torch.cuda.Event] = deque()

    def step(self, batch: Batch, step: int, lr: float) -> dict[str, Tensor]:
        """Take one optimizer step. Every rank must call this together.

        Args:
            batch: This rank's share of the global batch.
            step: The number of steps taken before this one. It seeds the dropout.
            lr: The schedule's learning rate.

        Returns:
            This rank's share of the total, under "loss", and of each term, under "NAME_loss".
        """
        if self._model is None:
            self._model = self._wrap_for_ddp(batch)
        self._seed_dropout(step)
        losses: dict[str, Tensor] = {}
        parts = batch.split(self._count_micro_batches(batch))
        eager = not (self._compiled and self._compiled.should_compile(batch, len(parts)))
        for part in parts:
            for name, value in self._backward(self._model, part, eager, synchronise=part is parts[-1]).items():
                losses[name] = losses[name] + value if name in losses else value

        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        norm = self._check_gradients(gradients, losses["loss"])
        if max_norm := self.config.optimizer.clip_norm:
            nn.utils.clip_grads_with_norm_(list(self.parameters.values()), max_norm, norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.method.after_step(self.ranks)
        if self.ema:
            self.ema.update(step)
        if self._copy_stream:
            self._keep_queue_short()
        return losses

    def _check_gradients(self, gradients: list[Tensor], loss: Tensor) -> Tensor:
        """Unscale the `gradients`, set `non_finite` if training has diverged, and return the gradients' norm.

        In fp16, gradients that overflow only skip this step and halve the loss scale. Any other value that is not
        finite means divergence.
        """
        if self.loss_scale:
            self.loss_scale.unscale(gradients)
        norm = nn.utils.get_total_norm(gradients)
        is_fatal = has_overflowed = ~norm.isfinite()
        if self.loss_scale:
            is_fatal = self.loss_scale.update(has_overflowed) | ~self.ranks.sum(loss.clone()).isfinite()
            self.optimizer.found_inf = self.non_finite.masked_fill(has_overflowed, 1)  # type: ignore[attr-defined]
        self.non_finite.masked_fill_(is_fatal, 1)
        return norm

    def close(self) -> None:
        """Discard all compiled code, so that this stage's CUDA graphs free their memory.

        This resets `torch.compiler`, so the calling program's compiled functions are traced again too.
        """
        if self._compiled:
            torch.compiler.reset()

    def optimizer_state(self) -> dict[str, Tensor]:
        """Return the live tensors of the optimizer, the moving average and the loss scale, by "NAME/SLOT"."""
        state: dict[str, Tensor] = {}
        if self.ema:
            state |= {f"{name}/ema": value for name, value in self.ema.averages.items()}
        if self.loss_scale:
            state |= {f"{LOSS_SCALE_KEY}/{slot}": value for slot, value in self.loss_scale.state().items()}
        for name, parameter in self.parameters.items():
            state |= {f"{name}/{slot}": value for slot, value in self.optimizer.state.get(parameter, {}).items()}
        return state

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        """Restore a `state` that `optimizer_state` returned."""
        for key, value in state.items():
            name, slot = key.rsplit("/", 1)
            if name == LOSS_SCALE_KEY:
                if self.loss_scale:  # the run may have moved to a GPU that has bf16
                    self.loss_scale.state()[slot].copy_(value)
                continue
            if self.ema and slot == "ema":
                self.ema.averages[name].copy_(value)
                continue
            parameter = self.parameters[name]
            # A fused kernel walks memory in order, so the state needs its parameter's layout.
            like = torch.empty((), device=parameter.device) if slot == "step" else torch.empty_like(parameter)
            self.optimizer.state[parameter][slot] = like.copy_(value)

    def _backward(self, model: nn.Module, batch: Batch, eager: bool, synchronise: bool) -> dict[str, Tensor]:
        """Run the forward and backward pass of one micro-batch, and return its losses.

        With `eager`, compiled code is not used. With `synchronise`, DDP sums the gradients over the ranks.
        """
        is_deferred = isinstance(model, DistributedDataParallel) and not synchronise
        with model.no_sync() if is_deferred else nullcontext():  # type: ignore[operator]
            if self._copy_stream is not None:
                batch = batch.to_gpu(self.ranks.device, self._copy_stream)
            with self._attention_kernels():
                losses = model(batch, eager) if self._compiled else model(batch)
            check_losses(losses, self.config.method.name)
            total = torch.stack([loss.weight * loss.value for loss in losses.values()]).sum()
            # DDP averages the ranks' gradients, but their shares must be added, so multiply by the number of ranks.
            # A loss that is not finite makes its gradients NaN, which tells every rank without another collective.
            factor = torch.where(total.isfinite(), float(self.ranks.size), math.nan)
            total.backward(factor * self.loss_scale.scale if self.loss_scale else factor)
        return {"loss": total.detach(), **{f"{name}_loss": loss.value.detach() for name, loss in losses.items()}}

    def _attention_kernels(self) -> AbstractContextManager[None]:
        """Return a context in which attention has deterministic gradients, if the config asks for them.

        A GPU's fused kernels have them only in PyTorch's strict mode, which refuses some other layers outright.
        """
        is_needed = self.config.deterministic and self.ranks.device.type == "cuda"
        return sdpa_kernel(SDPBackend.MATH) if is_needed else nullcontext()

    def _wrap_for_ddp(self, batch: Batch) -> nn.Module:
        """Return the module to train: the method, wrapped in DistributedDataParallel if there are several ranks."""
        model: nn.Module = self._compiled or self.method
        if self.ranks.communicates:
            self.ranks.barrier()  # other ranks may still be downloading, and DDP's wait would time out
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
            # DDP regroups its buckets after its first pass, which changes the order of the sums.
            # So make that pass on an empty batch, which keeps a resumed run equal bit for bit.
            self._backward(model, batch.slice(0, 0), eager=True, synchronise=True)
            self.optimizer.zero_grad()
        return model

    def _keep_queue_short(self) -> None:
        """Wait until the GPU is at most MOST_STEPS_QUEUED steps behind.

        A GPU would accept hundreds of CUDA graphs in advance, and each waiting step holds its batch in the GPU's
        memory.
        """
        self._queued.append(done := torch.cuda.Event(blocking=True))
        done.record(torch.cuda.current_stream(self.ranks.device))
        if len(self._queued) > MOST_STEPS_QUEUED:
            self._queued.popleft().synchronize()

    def _count_micro_batches(self, batch: Batch) -> int:
        """Return how many micro-batches to cut `batch` into.

        The count follows the largest share of any rank, since sync norm needs all ranks to take equally many passes.
        """
        largest_share = math.ceil(batch.global_size / self.ranks.size)
        return math.ceil(largest_share / (self.config.micro_batch_size or largest_share))

    def _seed_dropout(self, step: int) -> None:
        """Seed PyTorch's generators from the run's seed, `step` and the rank, so checkpoints need not store them."""
        seed = int(json_digest([self.config.seed, step, self.ranks.rank]), 16)
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
