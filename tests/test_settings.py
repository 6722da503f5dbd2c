import json
import re
import time
from functools import reduce
from pathlib import Path

import pytest
from pydantic import BaseModel

from sparkugc.cli import main
from sparkugc.config.limits import MAX_TEXT
from sparkugc.config.loading import load_settings, parse_settings
from sparkugc.config.schema import Settings
from sparkugc.config.secrets import redact, settings_json
from sparkugc.errors import InputError

ROOT = Path(__file__).parents[1]


@pytest.fixture
def conf(tmp_path):
    path = tmp_path / "conf.toml"
    path.write_text('[input.interactions]\npath = "events"\n[output]\npath = "out"\n', encoding="utf-8-sig")
    return path


def test_a_set_value_is_toml_or_else_text(conf):
    overrides = [
        "recommend.top_n=7",
        "model.name=popularity",
        "input.interactions.time=false",
        "input.interactions.table=a.b",
    ]
    settings = load_settings(conf, overrides)
    assert (settings.recommend.top_n, settings.model.name) == (7, "popularity")
    assert settings.input.interactions.model_dump(exclude_defaults=True) == {"table": "a.b", "time": False}


def test_spark_properties_are_flattened_and_prefixed(conf):
    conf.write_text(conf.read_text("utf-8-sig") + '[spark]\nsql.ansi.enabled = true\n"spark.executor.cores" = 4\n')
    assert load_settings(conf, ["spark.executor.cores=2", "spark.a=1", "spark.a.b=2"]).spark == {
        "spark.sql.ansi.enabled": "true", "spark.executor.cores": "2", "spark.a": "1", "spark.a.b": "2",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recommend.topn=3", "recommend: unknown key 'topn'. Did you mean 'top_n'?"),
        ("modle.name=bpr", "Did you mean 'model'?"),
        ("model.name=als", "model.name: should be "),
        ("recommend.top_n=0", "recommend.top_n: should be greater than or equal to 1, not 0."),
        ("recommend.top_n=true", "recommend.top_n: should be a valid integer, not True."),
        ("model.dimensions=100000", "model.dimensions: should be less than or equal to 1024"),
        ("train.l2=nan", "train.l2: should be a finite number"),
        ("input.interactions.time=true", "input.interactions.time: should be a valid string, not True."),
        ("input.items.creator=author", "input.items names no data"),
        ("evaluate.baselines.ours.format=csv", "evaluate.baselines.ours names no data"),
        ("timezone=Mars/Olympus", "timezone: 'Mars/Olympus' is no time zone"),
        ("model=abcprec", "model: should be a section"),
        ("output.path.x=1", "path is a value, not a section"),
        ("evaluate.models=['abcprec_h3']", "evaluate.models: no model or variant is called 'abcprec_h3'"),
        ("evaluate.variants.mine.train.l3=1", "evaluate.variants.mine: train: unknown key 'l3'"),
        ("evaluate.variants.mine.train.own_items=true", "cannot differ between models"),
        ("evaluate.metric=ndcg@7", "'ndcg@7' is not measured"),
        ("tune.grid.train.l2=[-1]", "tune.grid: train.l2: should be greater"),
        ("output.path=s3a://me:pw@bucket/out", "output.path holds a password"),
        ("top_n", "write it as key=value"),
    ],
)
def test_a_wrong_setting_is_named(conf, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_settings(conf, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[output\n", "is not TOML"),
        ("[input.interactions]\npath = 'a'", "output.path is not set"),
        ("[input.interactions]\npath = 'a'\nquery = 'b'", "path and query are both set"),
    ],
)
def test_a_wrong_file_is_explained(conf, text, message):
    conf.write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(conf)


def table(count, value, key="k"):
    return "{" + ", ".join(f"{key}{number} = {value}" for number in range(count)) + "}"


def assert_refused_briefly(read, message):
    started = time.process_time()
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        read()
    assert len(str(refusal.value)) < 800
    assert time.process_time() - started < 5


GRID = f"{{ l2 = {[*range(50)]}, bridge = {[*range(50)]}, creator_l2 = {[*range(50)]} }}"
EXCESSES = {
    "nested tables": ("seed", "{a=" * 5000 + "1" + "}" * 5000, "limit of 32 levels"),
    "nested lists": ("seed", "[" * 5000 + "]" * 5000, "limit of 32 levels"),
    "dotted key": ("spark" + ".a" * 5000, "1", "limit of 32 levels"),
    "keys in tables": ("seed", "{a.a.a.a.a.a=" * 10 + "1" + "}" * 10, "limit of 32 levels"),
    "5 MB value": ("timezone", repr("x" * 5_000_000), "1,048,576"),
    "long query": ("input.items.query", repr("x" * 600_000), "has 600,000 characters, and the limit is 500,000"),
    "long name": ("input.items.item", repr("x" * 400_000), "at most 1000 characters"),
    "long choice": ("model.name", repr("x" * 400_000), "model.name: should be "),
    "long zone": ("timezone", repr("a/" * 400 + "a"), "at most 100 characters"),
    "long key": ("x" * 400_000, "1", "the limit is 500"),
    "long integer": ("seed", "0x" + "f" * 9000, "limit of 64 bits"),
    "long list": ("tune.grid.train.l2", str([1] * 100_000), "has 100,000 entries, and the limit is 1,000"),
    "grid values": ("tune.grid.train.l2", str([1] * 101), "has 101 entries, and the limit is 100"),
    "grid combinations": ("tune.grid.train", GRID, "limit of 100,000 combinations"),
    "variants": ("evaluate.variants", table(101, "{}"), "has 101 variants, and the limit is 100"),
    "values": ("spark", table(20, [1] * 1000), "limit of 10,000 values"),
    "problems": ("input.interactions.weights", table(1000, -1), "And 995 more."),
    "known names": ("evaluate", f"{{ models = ['?'], variants = {table(100, '{}', 'v' * 400)} }}", "is called '?'"),
}


@pytest.mark.parametrize(("key", "value", "message"), EXCESSES.values(), ids=EXCESSES)
def test_settings_past_a_limit_are_refused_at_once_and_briefly(conf, key, value, message):
    assert_refused_briefly(lambda: load_settings(conf, [f"{key}={value}"]), message)
    conf.write_text(f"{key} = {value}")
    assert_refused_briefly(lambda: load_settings(conf), message)


@pytest.mark.parametrize(
    "text",
    ["[" + "a." * 5000 + "a]", "[[" + "'a' . " * 900 + "a]]", f"[{'a' * 400_000}]\n" * 2, "seed = " + "9" * 9000],
    ids=["deep header", "quoted header", "long header twice", "digits"],
)
def test_the_command_refuses_an_unreadable_file_in_a_line(conf, capsys, text):
    conf.write_text(text)
    assert main(["run", str(conf)]) == 2
    assert len(capsys.readouterr().err) < 400


def test_a_mapping_meets_the_same_limits():
    endless = {}
    endless["spark"] = endless
    for given, message in (
        (endless, "limit of 32 levels"),
        ({"seed": reduce(lambda inner, _: (inner,), range(5000), 1)}, "limit of 32 levels"),
        ({"seed": reduce(lambda inner, _: [inner] * 10, range(20), 1)}, "limit of 10,000 values"),
        ({"timezone": "x" * 5_000_000}, "the limit is 500,000"),
        ({"spark": dict.fromkeys("abc", "x" * MAX_TEXT)}, "limit of 1,048,576 characters"),
        ({"tune": {"grid": {"train.l2": [0.1] * 100_000}}}, "the limit is 1,000"),
        ({"train": {1: 2}}, "train has a key that is not text"),
    ):
        assert_refused_briefly(lambda given=given: parse_settings(given), message)


@pytest.mark.parametrize("quotes", ["'" * 3, '"' * 3, "'", '"'])
def test_the_limits_leave_room_for_a_long_query_and_many_weights(conf, quotes):
    query = ("SELECT " + "[{a.b" * 50 + ".c" * 50 + " # " + "1, " * MAX_TEXT)[:MAX_TEXT]
    conf.write_text(
        f"# {'[' * 50}\noutput.path = 'out'\n[input.interactions]\nquery = {quotes}{query}{quotes}\n"
        f"kind = 'kind'\nweights = {table(1000, 1)}"
    )
    given = load_settings(conf, [f"input.items.query={query[:300]}"]).input
    assert (given.interactions.query, given.items.query, len(given.interactions.weights)) == (query, query[:300], 1000)


@pytest.mark.parametrize("piece", ["a=", "://a:", "token", " ", "a.", "token'", "x-key"])
def test_redacting_the_longest_text_is_quick(piece):
    text = "pwd " + piece * (MAX_TEXT // len(piece)) + " url=a?x=1,sig=hunter9"
    started = time.process_time()
    assert redact(text).endswith(" url=a?x=1,sig=***")
    assert time.process_time() - started < 3


def test_an_excerpt_shows_no_part_of_a_secret(conf):
    secret = "correct horse " * 20
    with pytest.raises(InputError, match=r"seed: .* not '\*\*\*'"):
        load_settings(conf, [f"spark.my.password={secret}", f"seed={secret}"])


def test_recorded_settings_hold_no_secret(conf):
    overrides = [
        "spark.hadoop.fs.s3a.secret.key=hunter2",
        "spark.hadoop.fs.s3a.access.key=hunter2",
        "spark.executor.extraJavaOptions=-Dx=1 -Dfs.s3a.secret.key=hunter2",
        "input.interactions.options.url=jdbc:sqlserver://host;user=me;pwd=hunter2",
        "input.interactions.options.password=hunter2",
        "input.interactions.path=s3a://bucket/events?sig=hunter2",
        "input.items.query=SELECT * FROM jdbc.t WITH (url 'pg://me:hunter3@host', password 'hunter4')",
    ]
    recorded = settings_json(load_settings(conf, overrides))
    assert "hunter" not in recorded
    assert redact("Login with hunter2 failed") == "Login with *** failed"
    assert "bucket/events" in json.loads(recorded)["input"]["interactions"]["path"]


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_configurations_are_valid(path):
    output = load_settings(path).output
    assert output.path or output.database


def test_every_setting_is_documented():
    def keys(section):
        for name, field in section.model_fields.items():
            yield field.alias or name
            for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    yield from keys(kind)

    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/settings.md").read_text()))))
    assert set(keys(Settings)) - documented == set()
