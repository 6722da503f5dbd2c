import json
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from sparkugc.config.loading import load_settings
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
            yield name
            for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    yield from keys(kind)

    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/settings.md").read_text()))))
    assert set(keys(Settings)) - documented == set()
