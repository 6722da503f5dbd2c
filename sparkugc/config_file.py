"""From a TOML file and `--set` options to checked settings, and back to text without secrets."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sparkugc.config import Settings
from sparkugc.errors import InputError

SECRET_NAME = re.compile(r"secret|passw|pwd|token|credential|auth|signature|[._-]key|sas\b", re.I)
SECRET_IN_TEXT = re.compile(
    r"(?<=://)[^/@\s:]*:[^@\s]*(?=@)|(?:(?<=password=)|(?<=token=)|(?<=secret=)|(?<=sig=))[^&;\s]+", re.I
)


def load_settings(path: str | Path, overrides: Iterable[str] = ()) -> Settings:
    try:
        given = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"The configuration {path} is not TOML in UTF-8: {error}.") from None
    for override in overrides:
        _apply(given, override)
    settings = parse_settings(given)
    for name in type(settings.input).model_fields:
        source = getattr(settings.input, name)
        if source and not (source.path or source.table or source.query):
            raise InputError(f"input.{name} names no data. Set its path, table or query.")
    if not settings.output.path:
        raise InputError("output.path is not set. Name the folder that the tables go to.")
    return settings


def parse_settings(given: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(dict(given))
    except ValidationError as error:
        # A setting of several types fails once for each; the first says enough.
        problems = {_setting(problem): _describe(problem) for problem in reversed(error.errors())}
        lines = (f"{name or 'settings'}: {text}" for name, text in reversed(problems.items()))
        raise InputError("\n".join(lines)) from None


def run_date(given: date | str | None, timezone: str) -> date:
    if given is None:
        return datetime.now(ZoneInfo(timezone)).date()
    try:
        return date.fromisoformat(str(given))
    except ValueError:
        raise InputError(f"The run date {given!r} is no day of the calendar. Write it as YYYY-MM-DD.") from None


def redact(text: str) -> str:
    return SECRET_IN_TEXT.sub("***", text)


def settings_json(settings: Settings) -> str:
    def hide(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hide(key, inner) for key, inner in value.items()}
        if SECRET_NAME.search(name):
            return "***"
        return redact(value) if isinstance(value, str) else value

    return json.dumps(hide("", settings.model_dump()))


def _apply(given: dict[str, Any], override: str) -> None:
    name, equals, text = override.partition("=")
    if not equals or not name.strip():
        raise InputError(f"--set {override}: write it as key=value, such as recommend.top_n=20.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    name = name.strip()
    # A Spark property is one name, dots and all, and may be the prefix of another.
    *sections, key = name.split(".", 1 if name.startswith("spark.") else -1)
    for section in sections:
        given = given.setdefault(section, {})
        if not isinstance(given, dict):
            raise InputError(f"--set {name}: {section} is a value, not a section.")
    if key in ("path", "table", "query") and sections[:1] == ["input"]:
        for origin in ("path", "table", "query"):
            given.pop(origin, None)
    given.pop(key, None)
    given[key] = value


def _setting(problem: ErrorDetails) -> str:
    # pydantic adds the name of each alternative type to the location.
    type_name = re.compile(r"constrained-|literal\[|(str|bool|int|float)$")
    return ".".join(str(part) for part in problem["loc"] if not type_name.match(str(part)))


def _describe(problem: ErrorDetails) -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "model_type":
        return f"should be a section with keys of its own, not {problem['input']!r}."
    return f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r}."
