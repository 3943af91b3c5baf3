"""One optimizer step: micro-batches, DDP, and the guard against non-finite updates."""

import math
from collections import deque
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cbm_core.batch import Batch
from cbm_core.config import RunConfig
from cbm_core.models.contract import check_losses
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Method
from cbm_core.ranks import Ranks
from cbm_core.storage.files import digest
from cbm_core.training.averaging import AveragedWeights
from cbm_core.training.compiling import CompiledMethod
from cbm_core.training.loss_scaling import LossScale
from cbm_core.training.optimization import create_optimizer, parameter_groups

MOST_STEPS_QUEUED = 3
LOSS_SCALE = ".loss_scale"  # in a checkpoint, where no parameter has such a name


class Stepper:
    def __init__(self, method: Method[Any], config: RunConfig, ranks: Ranks, has_fixed_rows: bool = False) -> None:
        self.method, self.config, self.ranks = method, config, ranks
        compiles = config.compile and method.can_compile
        self._compiled = CompiledMethod(method, config, ranks, has_fixed_rows) if compiles else None
        self.parameters = {name: p for name, p in method.named_parameters() if p.requires_grad}
        self.optimizer = create_optimizer(parameter_groups(method, config.optimizer), config.optimizer)
        statistics = {
            name: own for name, own in method.named_buffers() if name.endswith(("running_mean", "running_var"))
        }
        self.ema = AveragedWeights({**self.parameters, **statistics}, config.ema_decay) if config.ema_decay else None
        # Once raised it stays raised, and the optimizer skips every update. It lives on the device,
        # so a step never waits to read it.
        self.non_finite = torch.zeros((), device=ranks.device)
        self.optimizer.found_inf = self.non_finite  # type: ignore[attr-defined]
        in_fp16 = any(
            own.precision == "fp16" and not own.is_frozen for own in method.modules() if isinstance(own, Encoder)
        )
        self.loss_scale = LossScale(ranks.device) if in_fp16 else None
        if self.loss_scale and config.optimizer.name == "sgd" and config.optimizer.momentum:
            for parameter in self.parameters.values():  # fused SGD leaves them unset if it skips the first step
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self._model: nn.Module | None = None
        self._copies = torch.cuda.Stream(ranks.device) if ranks.device.type == "cuda" else None
        self._queued: deque[torch.cuda.Event] = deque()

    def step(self, batch: Batch, step: int, lr: float) -> dict[str, Tensor]:
        """Update the weights, and return this rank's share of each loss."""
        if self._model is None:
            self._model = self._wrap(batch)
        self._seed_dropout(step)
        losses: dict[str, Tensor] = {}
        parts = batch.split(self._micro_batches(batch))
        eager = not (self._compiled and self._compiled.suits(batch, len(parts)))
        for part in parts:
            for name, value in self._backward(self._model, part, eager, synchronise=part is parts[-1]).items():
                losses[name] = losses[name] + value if name in losses else value

        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = self._checked_norm(gradients, losses["loss"])
        if most := self.config.optimizer.clip_norm:
            nn.utils.clip_grads_with_norm_(list(self.parameters.values()), most, norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.method.after_step(self.ranks)
        if self.ema:
            self.ema.update(step)
        if self._copies:
            self._keep_queue_short()
        return losses

    def _checked_norm(self, gradients: list[Tensor], loss: Tensor) -> Tensor:
        """In fp16, gradients that overflow cost one step and halve the scale. Anything else is divergence."""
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
        if self._compiled:
            torch.compiler.reset()  # or each stage's graphs would keep their GPU memory

    def optimizer_state(self) -> dict[str, Tensor]:
        averages = {f"{name}/ema": value for name, value in self.ema.averages.items()} if self.ema else {}
        scale = self.loss_scale.state() if self.loss_scale else {}
        return (
            averages
            | {f"{LOSS_SCALE}/{slot}": value for slot, value in scale.items()}
            | {
                f"{name}/{slot}": value
                for name, parameter in self.parameters.items()
                for slot, value in self.optimizer.state.get(parameter, {}).items()
            }
        )

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        for key, value in state.items():
            name, slot = key.rsplit("/", 1)
            if name == LOSS_SCALE:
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
        is_deferred = isinstance(model, DistributedDataParallel) and not synchronise
        with model.no_sync() if is_deferred else nullcontext():  # type: ignore[operator]
            batch = batch if self._copies is None else batch.to_gpu(self.ranks.device, self._copies)
            losses = model(batch, eager) if self._compiled else model(batch)
            check_losses(losses, self.config.method.name)
            total = torch.stack([loss.weight * loss.value for loss in losses.values()]).sum()
            # DDP averages where the shares must be added. A non-finite loss poisons its own gradients,
            # which carry the news to every rank without another collective.
            factor = torch.where(total.isfinite(), float(self.ranks.size), math.nan)
            total.backward(factor * self.loss_scale.scale if self.loss_scale else factor)
        return {"loss": total.detach(), **{f"{name}_loss": loss.value.detach() for name, loss in losses.items()}}

    def _wrap(self, batch: Batch) -> nn.Module:
        model: nn.Module = self._compiled or self.method
        if self.ranks.communicates:
            self.ranks.barrier()  # some may still be fetching, and DDP would wait only so long
            model = DistributedDataParallel(model, gradient_as_bucket_view=True)
            # DDP regroups its buckets after its first pass, which changes the order of the sums.
            # Spending that pass on no images keeps a resumed run bit-exact.
            self._backward(model, batch.slice(0, 0), eager=True, synchronise=True)
            self.optimizer.zero_grad()
        return model

    def _keep_queue_short(self) -> None:
        """A GPU accepts hundreds of CUDA graphs ahead, and each waiting step holds its batch in the GPU's memory."""
        self._queued.append(done := torch.cuda.Event(blocking=True))
        done.record(torch.cuda.current_stream(self.ranks.device))
        if len(self._queued) > MOST_STEPS_QUEUED:
            self._queued.popleft().synchronize()

    def _micro_batches(self, batch: Batch) -> int:
        """Counted on the largest share, since synchronised batch norm needs all ranks to agree."""
        largest_share = math.ceil(batch.global_size / self.ranks.size)
        return math.ceil(largest_share / (self.config.micro_batch_size or largest_share))

    def _seed_dropout(self, step: int) -> None:
        """Seeding every step leaves no generator state to checkpoint."""
        seed = int(digest([self.config.seed, step, self.ranks.rank]), 16)
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
