"""Settings as text that is safe to store beside the tables."""

import json
import re
from collections.abc import Mapping
from typing import Any

import tomli_w

from sparkugc.config.schema import Settings, flatten

SECRET_NAME = re.compile(
    r"secret|passw|pwd|token|credential(?!s\.provider)|authorization|\bsig\b|signature|[._-]key\b|(?:api|access|private)key|sas\b",
    re.I,
)
# Each pattern starts only where a URL or a word does, and stops before the next, which keeps its time linear.
# Digits and a slash after the colon are a port, except with S3, which has none and whose keys may hold slashes.
PASSWORD_IN_URL = re.compile(
    r"(?:(?:(?<=s3://)|(?<=s3[an]://))[^/@\s:]*+:|(?<=://)[^/@\s:]*+:(?!\d{1,5}/))(?:(?!://)[^@\s])*+(?=@)"
)
SECRET_ASSIGNMENT = re.compile(
    rf"(?<![\w.-])(?=[\w.-]++=)(?=[\w.-]*?(?:{SECRET_NAME.pattern}))([\w.-]++=)[^&;\s]+", re.I
)
# As in SQL's OPTIONS (password 'x'), or JSON.
QUOTED_VALUE = re.compile(
    r"""(?<!\w)(?=\w*?(?:secret|passw|pwd|token))(\w++['"`]?\s*+[=:,]?\s*+)('[^']*+'|"[^"]*+")""", re.I
)
HIDDEN = "***"
# A shorter value would be found in unrelated text.
SHORTEST_KNOWN = 6

_known_secrets: set[str] = set()


def note_secrets(given: Mapping[str, Any]) -> None:
    """From now on, hide these settings' secret values wherever they turn up, as in a library's message."""
    values = (str(value) for name, value in flatten(given) if SECRET_NAME.search(name))
    _known_secrets.update(value for value in values if len(value) >= SHORTEST_KNOWN)


def redact(text: str) -> str:
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = QUOTED_VALUE.sub(rf"\1'{HIDDEN}'", PASSWORD_IN_URL.sub(HIDDEN, text))
    return SECRET_ASSIGNMENT.sub(rf"\1{HIDDEN}", text)


def settings_json(settings: Settings) -> str:
    """A query of erased users may spell out their ids."""
    given = settings.model_dump()
    if (erased := given["input"]["erased_users"]) and erased["query"]:
        erased["query"] = HIDDEN
    return json.dumps(_without_secrets(given))


def settings_toml(settings: Settings) -> str:
    """Only what was set, be it to the default."""
    return tomli_w.dumps(_without_secrets(settings.model_dump(exclude_unset=True, exclude_none=True)))


def _without_secrets(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(inner, key) for key, inner in value.items()}
    if SECRET_NAME.search(name) and value is not None:
        return HIDDEN
    return redact(value) if isinstance(value, str) else value
