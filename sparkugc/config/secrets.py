"""Settings as text that is safe to store beside the tables."""

import json
import re
from typing import Any

import tomli_w

from sparkugc.config.schema import Settings

SECRET_NAME = re.compile(
    r"secret|passw|pwd|token|credential(?!s\.provider)|authorization|signature|[._-]key\b|(api|access|private)key|sas\b",
    re.I,
)
SECRET_IN_TEXT = re.compile(
    r"(?<=://)[^/@\s:]*:[^@\s]*(?=@)|(?:(?<=password=)|(?<=token=)|(?<=secret=)|(?<=sig=))[^&;\s]+", re.I
)


HIDDEN = "***"


def redact(text: str) -> str:
    return SECRET_IN_TEXT.sub(HIDDEN, text)


def settings_json(settings: Settings) -> str:
    return json.dumps(_without_secrets(settings.model_dump()))


def settings_toml(settings: Settings) -> str:
    """Only what differs from the defaults."""
    return tomli_w.dumps(_without_secrets(settings.model_dump(exclude_defaults=True)))


def _without_secrets(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(inner, key) for key, inner in value.items()}
    if SECRET_NAME.search(name):
        return HIDDEN
    return redact(value) if isinstance(value, str) else value
