"""Every setting, declared once. docs/settings.md describes them."""

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Annotated, Any, ClassVar, Literal, Self, get_args
from zoneinfo import ZoneInfo

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from sparkugc.config.limits import MAX_ENTRIES, MAX_PARTITIONS, excerpt
from sparkugc.errors import suggestion

MAX_TOP_N = 10_000
MAX_DIMENSIONS = 1024
MAX_EMBEDDING = 4096
MAX_ID_BYTES = 2048
MAX_NAME, MAX_PATH, MAX_OPTIONS = 1000, 10_000, 100
MAX_VARIANTS, MAX_BASELINES = 100, 20
MAX_POSTGRES_NAME = 63
MAX_AUDIENCES, MAX_FEEDS, MAX_GROUPS = 16, 20, 100
MAX_GRID_VALUES = 100
# Optuna lists every combination before the first trial.
MAX_GRID_COMBINATIONS = 100_000
# A training step holds a few matrices of this many numbers.
MAX_STEP_SCORES = 2**28

ModelName = Literal[
    "blend", "abcprec", "nbcprec", "cprec", "fm", "vista", "bpr", "naive_bayes", "popularity", "trending"
]
USUAL_VARIANTS = (
    "popularity", "trending", "naive_bayes", "bpr", "vista", "fm", "cprec", "nbcprec", "abcprec_h1", "abcprec_h2",
    "blend",
)  # fmt: skip
USUAL_NEIGHBOURS = 500
LIST_METRICS = ("precision", "recall", "ndcg", "map", "mrr", "hit_rate")
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[Text, Field(max_length=MAX_NAME)]
Place = Annotated[Text, Field(max_length=MAX_PATH)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Strength = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Days = Annotated[float, Field(gt=0, le=100_000)]
ListLength = Annotated[int, Field(ge=1, le=MAX_TOP_N)]
# TOML has no null with which to undo a setting.
OR_AUTO = BeforeValidator(lambda given: None if isinstance(given, str) and given == "auto" else given)
ONE_OR_SEVERAL = BeforeValidator(lambda given: [given] if isinstance(given, str | int | float) else given)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, Mapping) else ():
            if key not in known:
                raise ValueError(f"unknown key {excerpt(key)!r}. {suggestion(key, known)}")
        return given


class Source(Section):
    path: Place | None = None
    table: Name | None = None
    query: Text | None = None
    format: Literal["parquet", "csv", "json", "orc", "delta", "iceberg"] | None = None
    options: dict[str, str | bool | int | float] = Field(default={}, max_length=MAX_OPTIONS)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        given = [key for key in ("path", "table", "query") if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} are both set. Keep one.")
        return self


class Interactions(Source):
    user: Name = "user_id"
    item: Name = "item_id"
    time: Name | Literal[False] | None = None
    time_format: Name | None = None
    kind: Name | None = None
    weights: dict[str, Annotated[float, Field(ge=0, le=1e6)]] = Field(default={}, max_length=MAX_ENTRIES)
    sample_users: float = Field(default=1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _weights_go_with_kind(self) -> Self:
        if bool(self.kind) != any(self.weights.values()):
            raise ValueError(
                "kind and weights go together: name the column, and give at least one of its values a weight above 0."
            )
        return self


class Items(Source):
    item: Name = "item_id"
    creator: Name = "creator_id"
    created_at: Name | Literal[False] | None = None
    time_format: Name | None = None
    category: Name | None = None
    tags: Name | None = None
    text: Annotated[list[Name], Field(max_length=MAX_OPTIONS), ONE_OR_SEVERAL] = []
    embedding: Name | None = None
    audience: Name | None = None

    @property
    def content_columns(self) -> dict[str, list[str]]:
        """Those that are set, by their setting."""
        named = self.model_dump(include={"category", "tags", "text", "embedding"}, exclude_defaults=True)
        return {key: names if isinstance(names, list) else [names] for key, names in named.items()}


class Impressions(Source):
    user: Name = "user_id"
    item: Name = "item_id"
    time: Name = "timestamp"
    time_format: Name | None = None


class Input(Section):
    interactions: Interactions = Interactions()
    items: Items | None = None
    preferences: Source | None = None
    blocked_items: Source | None = None
    blocked_creators: Source | None = None
    excluded_users: Source | None = None
    erased_users: Source | None = None
    target_users: Source | None = None
    memberships: Source | None = None
    impressions: Impressions | None = None


class Output(Section):
    path: Place | None = None
    database: Name | None = None
    format: Literal["parquet", "delta", "iceberg"] = "parquet"
    keep_days: int | None = Field(default=None, ge=1, le=100_000)


class Model(Section):
    name: ModelName = "blend"
    dimensions: int = Field(default=64, ge=1, le=MAX_DIMENSIONS)
    similarity: Literal["h1", "h2"] = "h2"


class Content(Section):
    model: Place | None = None


class Refresh(Section):
    active_days: Days | None = None


class Experiment(Section):
    control: float = Field(default=0, ge=0, lt=1)


class Server(Section):
    """Where the lists are exported to."""

    url: Place
    schemes: ClassVar[tuple[str, ...]]
    password_variable: ClassVar[str]

    @field_validator("url")
    @classmethod
    def _is_plain_url(cls, url: str) -> str:
        # Stricter than PASSWORD_IN_URL, which must let pass a path or a sentence that merely has an @ after a port.
        if re.search(r"://[^/@]*:[^@]*@|[?&\s]\w*password\s*=", url):
            raise ValueError(f"holds a password, which would reach the logs. Give it in {cls.password_variable}.")
        if url.partition("://")[0] not in cls.schemes:
            raise ValueError(f"should begin with {cls.schemes[0]}://.")
        return url


class Postgres(Server):
    schemes = ("postgresql", "postgres")
    password_variable = "PGPASSWORD"
    # pydantic has a method called `schema`.
    schema_name: Name = Field(default="sparkugc", alias="schema")

    @field_validator("schema_name")
    @classmethod
    def _fits(cls, name: str) -> str:
        if len(name.encode()) > MAX_POSTGRES_NAME or "\0" in name:
            raise ValueError(f"Postgres takes names of up to {MAX_POSTGRES_NAME} bytes, without a NUL.")
        return name


class Redis(Server):
    schemes = ("redis", "rediss", "unix")
    password_variable = "REDIS_PASSWORD"
    prefix: Name = "sparkugc"


class Export(Section):
    """Each has a module of its name in output/export. No other code names a kind of server."""

    postgres: Postgres | None = None
    redis: Redis | None = None


class Train(Section):
    loss: Literal["softmax", "bpr"] = "softmax"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    warm_start: bool = True
    own_items: bool = False
    window_days: Annotated[Days | None, OR_AUTO] = None
    partitions: Annotated[int | None, Field(ge=1, le=MAX_PARTITIONS), OR_AUTO] = None
    epochs: Annotated[Count | None, OR_AUTO] = None
    learning_rate: Annotated[float | None, Field(gt=0), OR_AUTO] = None
    l2: Annotated[Strength | None, OR_AUTO] = None
    creator_l2: Annotated[Strength | None, OR_AUTO] = None
    bridge: Annotated[Strength | None, OR_AUTO] = None
    optimizer: Literal["adagrad", "adam"] = "adagrad"
    sampling: Literal["pairs", "users"] = "pairs"
    negatives: Annotated[int | None, Field(ge=1, le=8192), OR_AUTO] = None
    batch_size: Annotated[int | None, Field(ge=1, le=2**18), OR_AUTO] = None
    max_epochs: Annotated[Count | None, OR_AUTO] = None
    stopping: Annotated[Literal["patient", "thrifty"] | None, OR_AUTO] = None

    @model_validator(mode="after")
    def _step_fits_in_memory(self) -> Self:
        if (scores := (self.batch_size or 1) * (self.negatives or 1)) > MAX_STEP_SCORES:
            raise ValueError(f"batch_size × negatives is {scores:,}, and the limit is {MAX_STEP_SCORES:,}. Lower one.")
        return self


class NaiveBayes(Section):
    smoothing: float = Field(default=0.5, ge=0, le=1)
    shrinkage: Strength = 50
    estimate: Literal["multinomial", "share"] = "multinomial"
    panel: float = Field(default=1.0, gt=0, le=1)
    max_history: Count = 5000
    neighbours: Annotated[int | None, Field(ge=0, lt=2**31), OR_AUTO] = None
    count_repeats: bool = False

    def with_neighbours(self, automatic: int = USUAL_NEIGHBOURS) -> Self:
        """The same settings, with this number where none was given."""
        return self.model_copy(update={"neighbours": automatic}) if self.neighbours is None else self


class Recommend(Section):
    top_n: ListLength = 100
    retrieval: Literal["auto", "exact", "approximate"] = "auto"
    explain: bool = False
    max_per_creator: Count | None = None
    max_age_days: Days | None = None
    max_idle_days: Days | None = None
    max_impressions: Count = 3
    cooldown_days: Days = 14
    active_days: Days | None = None
    similar_items: ListLength | None = None
    similar_min_users: int = Field(default=3, ge=2, lt=2**31)
    creators: ListLength | None = None


class Feed(Section):
    where: Place | None = None
    group_by: Name | None = None
    groups: int | None = Field(default=None, ge=1, le=MAX_GROUPS)
    top_n: ListLength | None = None
    max_per_creator: Count | None = None
    max_age_days: Days | None = None
    max_idle_days: Days | None = None
    active_days: Days | None = None

    @model_validator(mode="after")
    def _groups_have_a_column(self) -> Self:
        if self.groups and not self.group_by:
            raise ValueError("groups needs group_by, the column whose values are the groups.")
        return self

    @property
    def reads_items(self) -> bool:
        return bool(self.where or self.group_by)

    def over(self, usual: Recommend) -> Recommend:
        """What the feed leaves unset is as for the main list."""
        own = self.model_dump(exclude={"where", "group_by", "groups"}, exclude_none=True)
        return usual.model_copy(update=own | {"explain": False})


class Gates(Section):
    max_quality_drop: Share = 0.5
    max_volume_drop: Share = 0.7
    max_length_drop: Share = 0.5
    max_rows_drop: Share = 0.5
    new_events: bool = True
    empty_rules: bool = True


class Evaluate(Section):
    protocol: Literal["holdout", "leave_one_out", "next_day", "all_day"] | None = None
    models: list[Name] | None = Field(default=None, min_length=1)
    dimensions: list[Annotated[int, Field(ge=1, le=MAX_DIMENSIONS)]] | None = Field(default=None, max_length=20)
    repeats: int = Field(default=5, ge=1, le=100)
    test_share: float = Field(default=0.2, gt=0, le=0.4)
    cutoffs: list[ListLength] = Field(default=[5, 10, 20], min_length=1, max_length=20)
    metric: Name | None = None
    exhibits: bool = True
    refresh_hours: Annotated[
        list[Annotated[float, Field(ge=0.25, le=24)]], Field(min_length=1, max_length=10), ONE_OR_SEVERAL
    ] = [24, 1]
    variants: dict[str, dict[str, Any]] = {}
    baselines: dict[Name, Source] = Field(default={}, max_length=MAX_BASELINES)

    @field_validator("models", "dimensions", "cutoffs", "refresh_hours")
    @classmethod
    def _distinct(cls, given: list[Any] | None) -> list[Any] | None:
        return given and list(dict.fromkeys(given))

    @field_validator("variants")
    @classmethod
    def _dotted_names(cls, given: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return {name: dict(flatten(changes)) for name, changes in given.items()}

    @model_validator(mode="after")
    def _baselines_are_no_models(self) -> Self:
        for name in self.baselines:
            if name in (*get_args(ModelName), *USUAL_VARIANTS, *self.variants):
                raise ValueError(f"baselines.{name} has the name of a model. Choose another.")
        return self

    @model_validator(mode="after")
    def _known_metric(self) -> Self:
        known = ["auc", *(f"{name}@{cutoff}" for cutoff in self.cutoffs for name in LIST_METRICS)]
        if self.metric and self.metric not in known:
            raise ValueError(
                f"metric {excerpt(self.metric)!r} is not measured at these cutoffs. {suggestion(self.metric, known)}"
            )
        return self


class Tune(Section):
    models: list[Name] | None = None
    trials: Count = 30
    minutes: float = Field(default=30, gt=0)
    grid: dict[str, Annotated[list[float | int | str | bool], Field(min_length=1, max_length=MAX_GRID_VALUES)]] = {}

    @field_validator("grid", mode="before")
    @classmethod
    def _dotted_names(cls, given: Any) -> Any:
        return dict(flatten(given)) if isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _grid_can_be_listed(self) -> Self:
        if prod(map(len, self.grid.values())) > MAX_GRID_COMBINATIONS:
            raise ValueError(f"grid has more than the limit of {MAX_GRID_COMBINATIONS:,} combinations.")
        return self


class Settings(Section):
    seed: int = Field(default=0, ge=0, lt=2**31)
    timezone: str = Field(default="UTC", max_length=100)
    broadcast_rows: int = Field(default=1_000_000, ge=0)
    similarity_users: Count = 1_000_000
    input: Input = Input()
    output: Output = Output()
    model: Model = Model()
    content: Content = Content()
    train: Train = Train()
    naive_bayes: NaiveBayes = NaiveBayes()
    recommend: Recommend = Recommend()
    feeds: dict[Name, Feed] = Field(default={}, max_length=MAX_FEEDS)
    refresh: Refresh = Refresh()
    experiment: Experiment = Experiment()
    export: Export = Export()
    gates: Gates = Gates()
    evaluate: Evaluate = Evaluate()
    tune: Tune = Tune()
    spark: dict[str, str] = Field(default={}, max_length=MAX_ENTRIES)

    @property
    def baselines(self) -> dict[str, Source]:
        """By their setting."""
        return {f"evaluate.baselines.{name}": source for name, source in self.evaluate.baselines.items()}

    @property
    def sources(self) -> dict[str, Source]:
        """All that are set, by their setting."""
        return {f"input.{name}": source for name, source in self.input if source} | self.baselines

    @model_validator(mode="after")
    def _text_model_has_text(self) -> Self:
        if self.content.model and not (self.input.items and self.input.items.text):
            raise ValueError("content.model has no text to embed. Name its columns in input.items.text.")
        return self

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name!r} is no time zone. Use a name such as 'Asia/Tokyo'.") from None
        return name

    @field_validator("spark", mode="before")
    @classmethod
    def _flat_properties(cls, given: Any) -> Any:
        """TOML nests `sql.shuffle.partitions = 8`; Spark wants one dotted name and text."""
        if not isinstance(given, Mapping):
            return given
        return {
            f"spark.{name.removeprefix('spark.')}": str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in flatten(given)
        }


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
