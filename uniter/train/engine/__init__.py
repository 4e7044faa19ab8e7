"""Devices, ranks and optimiser steps. Only this package imports Accelerate and DeepSpeed."""

from uniter.model.loading import UniterPreTrainedModel
from uniter.ops.heap import keep_freed_memory
from uniter.train.config import OptimizerSettings
from uniter.train.engine.base import Engine, Report, TrainingState
from uniter.train.engine.plain import PlainEngine
from uniter.train.engine.world import World

__all__ = ["Engine", "Report", "TrainingState", "World", "build_engine"]


def build_engine(world: World, model: UniterPreTrainedModel, settings: OptimizerSettings) -> Engine:
    """Takes over a float32 model: moves it to the device and casts it to the world's precision."""
    keep_freed_memory(world.device)
    if world.zero_stage is None:
        return PlainEngine(world, model, settings)
    from uniter.train.engine.zero import FlatZeroEngine, Zero3Engine  # seconds to import

    return (Zero3Engine if world.zero_stage == 3 else FlatZeroEngine)(world, model, settings)
