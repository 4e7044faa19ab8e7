"""Engines take optimiser steps on one device or many. Only they import Accelerate and DeepSpeed."""

from uniter.model.loading import UniterPreTrainedModel
from uniter.train.config import OptimizerSettings
from uniter.train.engine.base import Engine, StepReport, TrainingState
from uniter.train.engine.plain import PlainEngine
from uniter.train.engine.world import World

__all__ = ["Engine", "StepReport", "TrainingState", "World", "build_engine"]


def build_engine(world: World, model: UniterPreTrainedModel, settings: OptimizerSettings) -> Engine:
    """Return an engine for a float32 model, which moves to the world's device and precision."""
    if world.zero_stage is None:
        return PlainEngine(world, model, settings)
    from uniter.train.engine.zero import FlatZeroEngine, Zero3Engine  # takes seconds to import

    return (Zero3Engine if world.zero_stage == 3 else FlatZeroEngine)(world, model, settings)
