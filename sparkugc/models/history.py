"""The record of a training."""

from dataclasses import dataclass, field


@dataclass
class TrainingHistory:
    """What a training did: the settings that it chose, and each epoch's figures."""

    chosen: dict[str, float] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)
    curve: list[dict[str, float]] = field(default_factory=list)
