"""From a TOML file and `--set` options to checked settings, and from those to their variants."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any, get_args
from zoneinfo import ZoneInfo

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sparkugc.config.limits import MAX_DEPTH, MAX_SIZE, TOO_DEEP, check_size, excerpt, is_too_deep
from sparkugc.config.schema import MAX_VARIANTS, ModelName, Settings, Source, flatten
from sparkugc.config.secrets import PASSWORD_IN_URL, note_secrets, redact
from sparkugc.errors import InputError, suggestion

YEARS = range(1970, 9000)
MOST_PROBLEMS_SHOWN, LONGEST_PROBLEM = 5, 300
VARIABLE_SECTIONS = ("model", "train", "naive_bayes")
SHAPE_THE_LOG = ("train.own_items", "train.window_days")
HYPOTHESES = {f"abcprec_{name}": {"model.name": "abcprec", "model.similarity": name} for name in ("h1", "h2")}
# What a name means without a variant of that name, whose changes come on top.
IMPLIED = {model: {"model.name": model} for model in get_args(ModelName)} | HYPOTHESES


def load_settings(path: str | Path, overrides: Iterable[str] = ()) -> Settings:
    given = _read(path)
    for override in overrides:
        _apply(given, override)
    check_size(given)
    note_secrets(given)
    settings = parse_settings(given)
    _require_data(settings.sources)
    if not (settings.output.path or settings.output.database):
        raise InputError("output.path is not set. Name the folder that the tables go to, or an output.database.")
    paths = {name: source.path for name, source in settings.sources.items()} | {"output": settings.output.path}
    for name, place in paths.items():
        if PASSWORD_IN_URL.search(place or ""):
            raise InputError(
                f"{name}.path holds a password, which Spark would write to its logs. "
                "Give it as a property under [spark], such as hadoop.fs.s3a.secret.key."
            )
    return settings


def parse_settings(given: Mapping[str, Any] | Settings) -> Settings:
    if isinstance(given, Settings):
        return given
    if not isinstance(given, Mapping):
        raise InputError(f"settings should be a mapping, not a {type(given).__name__}.")
    check_size(given)
    settings = _validated(given)
    # Through the Python API an input may come as a DataFrame, but a baseline cannot.
    _require_data(settings.baselines)
    _check_variations(settings)
    return settings


def _require_data(sources: Mapping[str, Source]) -> None:
    for name, source in sources.items():
        if not (source.path or source.table or source.query):
            raise InputError(f"{excerpt(name)} names no data. Set its path, table or query.")


def _read(path: str | Path) -> dict[str, Any]:
    subject = f"configuration {excerpt(str(path), LONGEST_PROBLEM)}"
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_SIZE + 1)
        if len(content) > MAX_SIZE:
            raise InputError(f"The {subject} is larger than the limit of {MAX_SIZE:,} bytes.")
        if is_too_deep(text := content.decode("utf-8-sig")):
            raise InputError(f"The {subject} {TOO_DEEP}")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read the {subject}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"The {subject} is not TOML in UTF-8: {excerpt(str(error), 120)}.") from None


def _validated(given: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(dict(given))
    except ValidationError as error:
        # A setting of several types fails once for each; the first says enough.
        problems: dict[str, ErrorDetails] = {}
        for problem in error.errors():
            problems.setdefault(_setting(problem), problem)
        shown = list(problems.items())[:MOST_PROBLEMS_SHOWN]
        lines = [f"{excerpt(name) or 'settings'}: {_describe(problem)}" for name, problem in shown]
        if len(problems) > len(shown):
            lines.append(f"And {len(problems) - len(shown):,} more.")
        raise InputError("\n".join(lines)) from None


def run_date(given: date | str | None, timezone: str) -> date:
    if given is None:
        return datetime.now(ZoneInfo(timezone)).date()
    try:
        day = date.fromisoformat(str(given))
    except ValueError:
        raise InputError(f"The run date {given!r} is no day of the calendar. Write it as YYYY-MM-DD.") from None
    if day.year not in YEARS:
        raise InputError(f"The run date {day} is outside the years {YEARS[0]} to {YEARS[-1]}.")
    return day


def run_time(given: datetime | str | None, timezone: str) -> datetime:
    """In UTC. A time without an offset is the site's own, and where the clocks go back, the earlier of the two."""
    try:
        moment = datetime.now(UTC) if given is None else datetime.fromisoformat(str(given))
    except ValueError:
        raise InputError(f"The time {excerpt(str(given))!r} is not ISO 8601. Write it as YYYY-MM-DDTHH:MM.") from None
    run_date(moment.date(), timezone)
    moment = given if isinstance(given, datetime) else moment
    return moment.replace(tzinfo=moment.tzinfo or ZoneInfo(timezone)).astimezone(UTC)


def local_date(moment: datetime, timezone: str) -> date:
    return moment.astimezone(ZoneInfo(timezone)).date()


def last_run_date(timezone: str) -> date:
    """Tomorrow, so that a night may start before midnight."""
    return run_date(None, timezone) + timedelta(days=1)


def with_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """`changes` has dotted names, such as `train.l2`."""
    given = settings.model_dump(exclude_unset=True)
    for name, value in changes.items():
        _assign(given, name, value)
    return _validated(given)


def variant_settings(settings: Settings, name: str) -> Settings:
    """The settings of a model, a hypothesis or a variant that `evaluate.models` or `tune.models` names."""
    variants = settings.evaluate.variants
    if name not in IMPLIED | variants:
        hint = excerpt(suggestion(name, IMPLIED | variants), LONGEST_PROBLEM)
        raise InputError(f"no model or variant is called {excerpt(name)!r}. {hint}")
    return with_changes(settings, IMPLIED.get(name, {}) | variants.get(name, {}))


def differences(base: Settings, other: Settings) -> dict[str, Any]:
    """The changes that turn one model's settings into another's."""
    before, after = (dict(flatten(each.model_dump(include=set(VARIABLE_SECTIONS)))) for each in (base, other))
    return {name: "auto" if value is None else value for name, value in after.items() if value != before[name]}


def as_variant(base: Settings, name: str, wanted: Settings) -> dict[str, Any]:
    """The changes under which `name` gives the wanted settings, whatever that name implies."""
    return differences(base, wanted) | differences(with_changes(base, IMPLIED.get(name, {})), wanted)


def _check_variations(settings: Settings) -> None:
    """Find a wrong variant or grid now, and not after an hour of training."""
    variants = settings.evaluate.variants
    # `tune` adds a variant for each built-in name, and what it writes must stay within the limit.
    if (count := len(variants.keys() - IMPLIED.keys())) > MAX_VARIANTS:
        raise InputError(f"evaluate.variants has {count:,} variants, and the limit is {MAX_VARIANTS}.")
    variations = [(f"evaluate.variants.{excerpt(name)}", changes) for name, changes in variants.items()]
    variations += [("tune.grid", {name: value}) for name, values in settings.tune.grid.items() for value in values]
    place = ""
    try:
        for place, changes in variations:  # noqa: B007
            for name in changes:
                if name.partition(".")[0] not in VARIABLE_SECTIONS or name in SHAPE_THE_LOG:
                    raise InputError(
                        f"{excerpt(name)} cannot differ between models, which all learn from the same log."
                    )
            with_changes(settings, changes)
        for place, names in (("evaluate.models", settings.evaluate.models), ("tune.models", settings.tune.models)):  # noqa: B007
            for name in dict.fromkeys(names or ()):
                variant_settings(settings, name)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _apply(given: dict[str, Any], override: str) -> None:
    if len(override) > MAX_SIZE:
        raise InputError(f"A --set has {len(override):,} characters, and the limit is {MAX_SIZE:,}.")
    name, equals, text = override.partition("=")
    if not equals or not (name := name.strip()):
        raise InputError(f"--set {excerpt(redact(override))}: write it as key=value, such as recommend.top_n=20.")
    toml = f"value = {text}"
    # Text that opens no list or table, such as a query, is free to hold any brackets.
    is_deep = is_too_deep(toml)
    if name.count(".") >= MAX_DEPTH or (is_deep and text.lstrip().startswith(("[", "{"))):
        raise InputError(f"--set {excerpt(name)} {TOO_DEEP}")
    try:
        value = text if is_deep else tomllib.loads(toml)["value"]
    except ValueError:
        value = text
    _assign(given, name, value)


def _assign(given: dict[str, Any], name: str, value: Any) -> None:
    # A Spark property is one name, dots and all, and may be the prefix of another.
    *sections, key = name.split(".", 1 if name.startswith("spark.") else -1)
    for section in sections:
        given = given.setdefault(section, {})
        if not isinstance(given, dict):
            raise InputError(f"{excerpt(name)}: {excerpt(section)} is a value, not a section.")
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
        return excerpt(str(problem["ctx"]["error"]), LONGEST_PROBLEM)
    if problem["type"] == "too_long":
        return f"has {len(problem['input']):,} entries, and the limit is {problem['ctx']['max_length']:,}."
    # A secret that is cut short would no longer be recognised.
    given = excerpt(redact(repr(problem["input"])))
    if problem["type"] == "model_type":
        return f"should be a section with keys of its own, not {given}."
    return f"{problem['msg'].removeprefix('Input ')}, not {given}."
