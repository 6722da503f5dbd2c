"""Settings as text that is safe to store beside the tables."""

import json
import re
from typing import Any

import tomli_w

from sparkugc.config.schema import Settings

SECRET_NAME = re.compile(
    r"secret|passw|pwd|token|credential(?!s\.provider)|authorization|\bsig\b|signature|[._-]key\b|(api|access|private)key|sas\b",
    re.I,
)
PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s:]*:[^@\s]*(?=@)")
ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^&;\s]+)")
HIDDEN = "***"


def redact(text: str) -> str:
    return ASSIGNMENT.sub(_hide_value, PASSWORD_IN_URL.sub(HIDDEN, text))


def settings_json(settings: Settings) -> str:
    return json.dumps(_without_secrets(settings.model_dump()))


def settings_toml(settings: Settings) -> str:
    """Only what differs from the defaults."""
    return tomli_w.dumps(_without_secrets(settings.model_dump(exclude_defaults=True)))


def _hide_value(assignment: re.Match[str]) -> str:
    name, value = assignment.groups()
    return f"{name}={HIDDEN if SECRET_NAME.search(name) else redact(value)}"


def _without_secrets(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(inner, key) for key, inner in value.items()}
    if SECRET_NAME.search(name):
        return HIDDEN
    return redact(value) if isinstance(value, str) else value
