"""The processes of a run. A launcher turns DeepSpeed on; without one there is a single device."""

import copy
import logging
import os
from collections.abc import Callable
from typing import Any, Self

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs, PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers.integrations import unset_hf_deepspeed_config

from uniter.config import find_config
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.ops.devices import check_supported
from uniter.ops.precision import DTYPES, Precision, native_precision
from uniter.tasks.task import Runner
from uniter.train.engine.lifeline import COLLECTIVE_TIMEOUT, Lifeline, join_lifeline
from uniter.train.signals import PROCESS

# Set from the run's own config, so that there is one place to look.
OUR_KEYS = (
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
    """
    Attributes:
        zero_stage: None without DeepSpeed.
    """

    def __init__(self, precision: Precision | None = None, deepspeed: str = "zero1") -> None:
        on_cpu = not torch.cuda.is_available()
        device = torch.device("cpu" if on_cpu else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        check_supported(device)
        self.precision = precision or native_precision(device)
        self.zero_stage: int | None = None
        self._lifeline: Lifeline | None = None
        zero = _read_deepspeed_config(deepspeed)
        if "LOCAL_RANK" in os.environ:
            self.zero_stage = zero["zero_optimization"]["stage"]
            self.accelerator = _start_deepspeed(zero, self.precision, on_cpu)
            self._lifeline = join_lifeline()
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
        """The same single device for a plain engine, which benchmarks run beside another."""
        world = copy.copy(self)
        world.zero_stage, world.precision = None, precision or self.precision
        return world

    def detached(self) -> Self:
        """Only the device and the precision, which a plain engine in another process needs."""
        world = self.without_deepspeed()
        del world.accelerator, world._lifeline
        return world

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def sum(self, values: Tensor) -> Tensor:
        return self.accelerator.reduce(values, "sum")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order, on every rank."""
        return gather_object([value])

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def runner(self, model: nn.Module, call: Callable[..., Any] | None = None) -> Runner:
        """For a model on the device. `call` is an engine's own way of running its methods."""

        def run(method: str, *arguments: Any) -> Any:
            if model.training:
                model.eval()
            # These packs vary in size, and each new size would be compiled anew.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                return call(method, *arguments) if call else getattr(model, method)(*arguments)

        return Runner(run, self.gather, self.device, self.rank)

    def should_stop(self) -> bool:
        """Whether a signal has come to any rank. All ranks ask together, and get one answer."""
        return self._lifeline.should_stop() if self._lifeline else bool(PROCESS.signal)


def _read_deepspeed_config(name: str) -> dict[str, Any]:
    path = find_config("deepspeed", name)
    config = read_json(path)
    if config.get("zero_optimization", {}).get("stage") not in (1, 2, 3):
        raise UniterError(f"{path} must set zero_optimization.stage to 1, 2 or 3.")
    if clashes := [key for key in OUR_KEYS if key in config]:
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
        share = max(torch.get_num_threads() // int(os.getenv("LOCAL_SIZE", "1")), 1)
        torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(share))))
        # Without this, every rank's Accelerator believes that it is alone.
        PartialState(cpu=True, timeout=COLLECTIVE_TIMEOUT)
    if precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
        raise UniterError("DeepSpeed has no fp16 on this device. Set precision=bf16 or fp32.")
    # The engine says where accumulation ends, and has already divided by the global count.
    config = config | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    # Without the check, ZeRO-1 and ZeRO-2 apply a bf16 gradient that is not finite.
    config["bf16"] = {"enabled": precision == "bf16", "check_grad_overflow": True}
    # A fixed loss scale, to DeepSpeed: the engine sets it.
    config["fp16"] = {"enabled": precision == "fp16", "loss_scale": 1}
    # With offload, Accelerate would swap our AdamW for one that has lost its groups, betas and eps.
    config["zero_force_ds_cpu_optimizer"] = False
    # This timer waits for the device twice in every step.
    config["timers"] = {"throughput": {"enabled": False}}
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        mixed_precision="no" if precision == "fp32" else precision,
        kwargs_handlers=[InitProcessGroupKwargs(timeout=COLLECTIVE_TIMEOUT)],
    )
    # Told of ZeRO-3, transformers would load empty parameters. The engine needs whole ones.
    unset_hf_deepspeed_config()
    return accelerator
