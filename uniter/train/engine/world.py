"""The ranks of a run: how they start, exchange values and stop together.

A launcher turns DeepSpeed on. Without one there is a single process on a single device.
"""

import atexit
import copy
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers.integrations import unset_hf_deepspeed_config

from uniter.config import find_config
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.ops.devices import DTYPES, Precision, check_supported, native_precision
from uniter.tasks.task import Runner
from uniter.train import signals
from uniter.train.signals import PROCESS

HEARTBEAT_SECONDS = 0.25
# Ranks wait while the first tokenises, validates or saves, which can outlast NCCL's ten minutes.
# A rank that has died is noticed at once in any case.
COLLECTIVE_TIMEOUT = timedelta(hours=3)
# A DeepSpeed config may not have these: the run's config sets them, so there is one place to look.
RESERVED_KEYS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "optimizer",
    "scheduler",
    "bf16",
    "fp16",
)


class World:
    """This process's device, precision and place among the ranks of a run."""

    def __init__(self, precision: Precision | None = None, deepspeed: str = "zero1") -> None:
        on_cpu = not torch.cuda.is_available()
        device = torch.device("cpu" if on_cpu else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        check_supported(device)
        self.precision = precision or native_precision(device)
        self.zero_stage: int | None = None  # stays None without DeepSpeed
        self._watchdog: RankWatchdog | None = None
        config = _read_deepspeed_config(deepspeed)
        if "LOCAL_RANK" in os.environ:
            self.zero_stage = config["zero_optimization"]["stage"]
            self.accelerator = _start_deepspeed(config, self.precision, on_cpu)
            self._watchdog = _start_watchdog()
        else:
            self.accelerator = Accelerator(cpu=on_cpu, mixed_precision="no")
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        if self.size != int(os.environ.get("WORLD_SIZE", "1")):
            raise UniterError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {self.size} processes joined. "
                "Start the run with `deepspeed --module uniter ...`."
            )

    def without_deepspeed(self, precision: Precision | None = None) -> Self:
        """Return this world for a plain engine, which benchmarks run beside another engine."""
        world = copy.copy(self)
        world.zero_stage, world.precision = None, precision or self.precision
        return world

    def detached(self) -> Self:
        """Return a copy that can be pickled, for a plain engine in another process."""
        world = self.without_deepspeed()
        del world.accelerator, world._watchdog
        return world

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def sum(self, values: Tensor) -> Tensor:
        return self.accelerator.reduce(values, "sum")

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order, on every rank."""
        return gather_object([value])

    def on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the main rank alone, and return its result on every rank."""
        return self.gather(function() if self.is_main else None)[0]

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def runner(self, model: nn.Module, call: Callable[..., Any] | None = None) -> Runner:
        """Return a runner for a model on the device. `call` is how an engine calls its methods."""

        def run(method: str, *arguments: Any) -> Any:
            if model.training:
                model.eval()
            # These packs vary in size, and each new size would be compiled anew.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                return call(method, *arguments) if call else getattr(model, method)(*arguments)

        return Runner(run, self.gather, self.device, self.rank)

    def should_stop(self) -> bool:
        """Return whether any rank has had a signal. All ranks ask together, and get one answer."""
        return self._watchdog.should_stop() if self._watchdog else bool(PROCESS.signal)


class RankWatchdog:
    """A thread that ends this rank when another has died, whatever the main thread waits for.

    NCCL would wait for the dead rank until its timeout, and a launcher's SIGTERM is only noted.
    Heartbeats and votes to stop go over gloo, on the host, so that they wait for no GPU.
    """

    def __init__(self) -> None:
        self._heartbeats: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._votes: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._vote = torch.zeros(1)
        self._pending_vote: dist.Work | None = None
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()
        PROCESS.has_joined = True

    def should_stop(self) -> bool:
        """Return whether any rank had a signal at the last call. The vote runs while ranks work."""
        if self._pending_vote:
            self._pending_vote.wait()
            self._pending_vote = None
            if self._vote.item():
                return True
        self._vote.fill_(PROCESS.signal)
        self._pending_vote = dist.all_reduce(self._vote, group=self._votes, async_op=True)
        return False

    def close(self) -> None:
        # After an uncaught error the others may be in a collective, and NCCL would wait for them.
        if hasattr(sys, "last_value"):
            signals.exit_now(1)
        self._is_closing.set()
        self._thread.join()

    def _watch(self) -> None:
        while True:
            is_closing = self._is_closing.wait(HEARTBEAT_SECONDS)
            flags = torch.tensor([is_closing, PROCESS.signal, not PROCESS.is_starting]).int()
            try:
                dist.all_reduce(flags, dist.ReduceOp.MAX, self._heartbeats)
            except RuntimeError:
                signals.exit_if_signalled_in_start_up()
                rank = os.environ["RANK"]
                signals.exit_now(1, f"rank {rank}: Another rank has failed or been killed.")
            any_closing, any_signalled, any_training = flags.tolist()
            if any_closing:
                return
            if any_signalled and not any_training:
                # Every rank must hear this before it notices that one has gone.
                time.sleep(HEARTBEAT_SECONDS)
                signals.exit_before_training()


@cache
def _start_watchdog() -> RankWatchdog | None:
    """Return the process's one watchdog, or None if its rank is alone. Clean up at exit."""
    watchdog = RankWatchdog() if dist.get_world_size() > 1 else None

    @atexit.register
    def close() -> None:
        if watchdog:
            watchdog.close()
        if dist.is_initialized():
            dist.destroy_process_group()

    return watchdog


def _read_deepspeed_config(name: str) -> dict[str, Any]:
    path = find_config("deepspeed", name)
    config = read_json(path)
    if config.get("zero_optimization", {}).get("stage") not in (1, 2, 3):
        raise UniterError(f"{path} must set zero_optimization.stage to 1, 2 or 3.")
    if clashes := [key for key in RESERVED_KEYS if key in config]:
        raise UniterError(f"Remove {', '.join(clashes)} from {path}: the run's config sets that.")
    for key in ("offload_optimizer", "offload_param"):
        if config["zero_optimization"].get(key, {}).get("device") == "nvme":
            raise UniterError(f'Set {key}.device to "cpu" in {path}: NVMe state cannot be saved.')
    return config


def _start_deepspeed(config: dict[str, Any], precision: Precision, on_cpu: bool) -> Accelerator:
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    if on_cpu:
        # This operator would be compiled at first use, and leaves shared memory behind.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # The launcher and Accelerate would each leave every rank to take all the cores.
        threads = max(torch.get_num_threads() // int(os.getenv("LOCAL_SIZE", "1")), 1)
        torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(threads))))
        # Without this, every rank's Accelerator believes that it is alone.
        PartialState(cpu=True, timeout=COLLECTIVE_TIMEOUT)
    if precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
        raise UniterError("DeepSpeed has no fp16 on this device. Set precision=bf16 or fp32.")
    # The engine says where accumulation ends, and has already divided by the global count.
    config = config | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    # Without the check, ZeRO-1 and ZeRO-2 apply a bf16 gradient that is not finite.
    config["bf16"] = {"enabled": precision == "bf16", "check_grad_overflow": True}
    # DeepSpeed takes the loss scale to be fixed, and the engine sets it before each step.
    config["fp16"] = {"enabled": precision == "fp16", "loss_scale": 1}
    # With offload, Accelerate would swap our AdamW for one that has lost its groups, betas and eps.
    config["zero_force_ds_cpu_optimizer"] = False
    # This timer waits for the device twice in every step.
    config["timers"] = {"throughput": {"enabled": False}}
    # Accelerate takes one DeepSpeed config per process, but a program may train, then evaluate.
    AcceleratorState._reset_state()
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[InitProcessGroupKwargs(timeout=COLLECTIVE_TIMEOUT)],
    )
    # Told of ZeRO-3, transformers would load empty parameters. The engine needs whole ones.
    unset_hf_deepspeed_config()
    return accelerator
