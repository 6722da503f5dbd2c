"""Category, tags, text and embeddings: from the columns to lists, similar items and reasons."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from commands import command, latest, run_on
from logs import Log, frame

from benchmarks.memory_log import indexed
from sparkugc import Community, InputError
from sparkugc.config.loading import parse_settings
from sparkugc.data.log import Partition
from sparkugc.data.tokens import word_tokens
from sparkugc.engine.blocks import Block, read_message
from sparkugc.engine.engine import InMemory
from sparkugc.engine.vectors import unit_length
from sparkugc.features.cache import Features
from sparkugc.features.text_vectors import TextModel
from sparkugc.models.blend.fitting import fit_reranker
from sparkugc.models.blend.reranker import untrained
from sparkugc.models.blend.signals import ALL_SIGNALS
from sparkugc.models.registry import recommender_for
from sparkugc.retrieval.ranker import list_rows
from sparkugc.retrieval.scan import ListOptions

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUICK = {"recommend": {"top_n": 5, "explain": True, "similar_items": 3}, "train": {"epochs": 2}}
# No two titles of a subject have a word in common, so only a text model can pair them.
TITLES = {
    "printer": ["Printer jams constantly", "Toner cartridge leaking", "Inkjet prints blank pages"],
    "baking": ["Sourdough loaf stays flat", "Bread crust too hard", "Yeast dough never rises"],
    "visa": ["Passport expired abroad", "Schengen visa refused", "Embassy lost my travel permit"],
}


def support_forum(topics=90, helpers=4):
    """Each user asks one question and reads nothing. A few helpers answer at random."""
    rng, subjects = np.random.default_rng(0), np.arange(topics) % 6
    asked = pd.Timestamp("2024-01-01", tz="UTC") - pd.to_timedelta(rng.uniform(0.3, 20, topics), "D").as_unit(
        "ns"
    ).floor("s")
    vocabulary = [
        [f"{stem}{number}" for number in range(4)] for stem in ("mail", "login", "theme", "backup", "plugin", "検索")
    ]
    items = {
        "item_id": np.arange(topics),
        "creator_id": np.arange(topics),
        "created_at": asked.as_unit("us"),
        "forum": subjects,
        "labels": [f"['help', 'about {subject}']" for subject in subjects],
        "title": [f"How to fix {' '.join(rng.choice(vocabulary[subject], 3, replace=False))}?" for subject in subjects],
        "body": [None, "", "word " * 100_000, *[None] * (topics - 3)],
        "photo": list(np.eye(6)[subjects] + rng.normal(size=(topics, 6)) / 10),
    }
    events = {"user_id": 1000 + rng.integers(helpers, size=topics), "item_id": items["item_id"]}
    return Log(pd.DataFrame(events).assign(timestamp=items["created_at"] + pd.Timedelta(hours=2)), pd.DataFrame(items))


@pytest.mark.parametrize(
    "columns", [{"text": ["title", "body"]}, {"embedding": "photo"}, {"category": "forum", "tags": "labels"}]
)
def test_users_who_only_ask_get_topics_like_their_own(spark, columns):
    log = support_forum()
    log.items.loc[89, ["forum", "labels", "title", "photo"]] = None
    with Community(*log.frames(spark), settings=QUICK | {"input": {"items": columns}}, date="2024-01-01") as community:
        lists, similar = (community.table(name).toPandas() for name in ("recommendations", "similar_items"))
    lists = lists[lists.user_id < 89]
    related = lists[lists.item_id % 6 == lists.user_id % 6]
    assert len(related) > 0.75 * len(lists)
    assert (related.because_item_id == related.user_id).mean() > 0.95
    assert similar.groupby("item_id").size().to_dict() == dict.fromkeys(range(89), 3)
    assert (similar.item_id % 6 == similar.similar_item_id % 6).all()
    assert similar.score.between(0, 1).all()
    assert (similar.item_id != similar.similar_item_id).all()


@pytest.mark.parametrize(("lists", "worth", "kept"), [(1600, 2, "tags"), (400, 2, "all"), (400, 0, "none")])
def test_the_reranker_keeps_the_content_that_tells_and_drops_the_rest(lists, worth, kept):
    rng = np.random.default_rng(0)
    signals = rng.standard_normal((lists * 20, len(ALL_SIGNALS))).astype(np.float16)
    utility = (worth * signals[:, ALL_SIGNALS.index("tags_lift")] + rng.gumbel(size=len(signals))).reshape(lists, 20)
    alike = {"has_candidates": True, "length": 20, "relevant": 1, "eligible": 20, "authorship": 0.1}
    examples = {name: np.full(lists, value) for name, value in alike.items()} | {"fraction": rng.random(lists)}
    examples |= {"signals": signals, "label": np.float32(utility == utility.max(axis=1, keepdims=True)).ravel()}
    stored, _ = read_message(*fit_reranker(untrained(True, True), False, True, 0, [Block(0, "examples", 0, examples)]))
    weights = {name: signal["linear"] for name, signal in stored["signals"].items()}
    assert weights["tags_lift"] > 1 if worth else weights["tags_lift"] == 0
    assert (weights["text_cosine"] == weights["content_cosine"] == 0) == (kept != "all")
    assert weights["author_match"] == pytest.approx(2 * 30 / (30 + 0.1 * lists))


def test_helpers_who_answer_anything_do_not_teach_that_to_the_askers():
    site = support_forum(1500, helpers=400)
    born = (pd.Timestamp("2024-01-01", tz="UTC") - site.items.created_at) / pd.Timedelta(days=1)
    age = np.random.default_rng(0).uniform(0, 0.3, 1500).clip(min=born - 1.5)
    helper = site.events.user_id.values + 500
    log = indexed(helper, np.arange(1500), np.arange(1500), 1900, age=age, born=born)
    described = {
        "tokens": word_tokens(pa.array(site.items.title.tolist())),
        "embedding": np.zeros((1500, 0), np.float16),
    }
    log = log.replacing("content", InMemory.holding([Block(0, "content", 0, described)]), has_content=True)
    features, blend = Features(log, settings := parse_settings(QUICK)), recommender_for("blend")
    model = blend.fit(features, settings)
    assert model.history.validation["blend_lists"] >= 40
    ranker = blend.ranker(model, features, settings)
    (lists,) = list_rows(ranker.ranking, ListOptions(5), Partition(log, 0, InMemory.listed(ranker.inputs(log))))
    assert (lists["item"] % 6 == lists["row"] % 6)[lists["row"] < 1500].mean() > 0.75


@pytest.mark.parametrize(
    ("columns", "photo", "told"),
    [
        ({"embedding": "photo"}, [1.0, 2.0], "uneven length: item '5' has 2 numbers, and '0' has 6"),
        ({"embedding": "photo"}, [1.0, 2, 3, 4, 5, np.inf], "item '5' has a NaN"),
        ({"embedding": "photo"}, [1.0, 2, 3, 4, 5, np.nan], "item '5' has a NaN"),
        ({"embedding": "title"}, None, "column 'title' holds 'How to fix .* no list of numbers"),
        ({"embedding": "forum"}, None, "column 'forum' is bigint, and should be an array of floats"),
        ({"text": ["title", "bdy"]}, None, "input.items.text: the input has no column 'bdy'. Did you mean 'body'"),
        ({"category": "photo"}, None, "should be one value for each item"),
    ],
)
def test_bad_content_is_refused_as_the_input_is_read(spark, columns, photo, told):
    log = support_forum(12)
    log.items.at[5, "photo"] = photo and np.array(photo)
    with pytest.raises(InputError, match=told):
        Community(*log.frames(spark), settings={"input": {"items": columns}}, date="2024-01-01")


@pytest.mark.slow
def test_a_csv_export_and_a_later_broken_row_change_nothing(spark, tmp_path):
    log, columns = support_forum(12), {"tags": "labels", "embedding": "photo", "category": "forum"}
    log.items["labels"] = [["help", f"about {subject}"] for subject in log.items.forum]
    saved = log.items.drop(columns="body").assign(photo=log.items.photo.map(lambda row: str(row.tolist())))
    saved.loc[12] = saved.iloc[0].copy().replace({saved.photo[0]: "[1, 2]"})
    saved.loc[12, ["item_id", "created_at"]] = 12, pd.Timestamp("2024-01-01", tz="UTC")
    saved.loc[::2, "labels"] = saved.labels[::2].map(", ".join)
    saved.to_csv(tmp_path / "items.csv", index=False)
    found = []
    for items, origin in (
        (frame(spark, log.items.astype({"item_id": str})), {}),
        (None, {"path": str(tmp_path / "items.csv")}),
    ):
        settings = {
            "input": {"items": columns | origin},
            "model": {"name": "popularity"},
            "recommend": {"similar_items": 5},
        }
        with Community(frame(spark, log.events), items, settings=settings, date="2024-01-01") as community:
            found.append(community.table("similar_items").toPandas())
    pd.testing.assert_frame_equal(*found)


@pytest.mark.slow
def test_the_text_model_reads_meaning_and_embeds_each_text_once(spark, tmp_path, capsys):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(MODEL).save(str(tmp_path / "model"))
    log, out = support_forum(9), tmp_path / "out"
    log.items["title"] = [titles[row] for row in range(3) for titles in TITLES.values()]
    log.items.loc[8, "created_at"] = pd.Timestamp("2024-01-01 09:00", tz="UTC")
    log.events = log.events[:8]
    conf = log.write(tmp_path, "[recommend]\ntop_n = 2\nsimilar_items = 2\nexplain = true\n[train]\nepochs = 1")
    settings = {"input__items__text": "title", "content__model": tmp_path / "model"}

    assert command("run", conf, **settings | {"content__model": tmp_path / "missing"}) == 2
    assert "content.model: a task cannot load" in capsys.readouterr().err
    assert not out.exists()

    def embedded(name, *rest, date="2024-01-01"):
        assert command(name, conf, *rest, date=date, **settings) == 0
        return run_on(out, date).embedded_texts

    assert embedded("run") == 8
    assert embedded("refresh", "--at", "2024-01-01T12:00") == 1
    similar, lists = latest(out, "similar_items"), latest(out, "recommendations").query("user_id < 9 and rank == 1")
    assert len(similar) == 18
    assert (similar.item_id % 3 == similar.similar_item_id % 3)[similar["rank"] == 1].all()
    assert (lists.item_id % 3 == lists.user_id % 3).mean() > 0.7
    log.items.loc[0, "title"] = "Printer jams again"
    log.write(tmp_path, "[recommend]\ntop_n = 2\n[train]\nepochs = 1")
    assert embedded("refresh", "--at", "2024-01-01T13:00") == 1
    assert embedded("run", "--force", date="2024-01-02") == 0
    assert command("refresh", conf, "--at", "2024-01-02T01:00", input__items__text="title") == 2
    assert "trained with the content settings" in capsys.readouterr().err


def test_a_texts_bytes_point_where_the_models_vector_does():
    from sentence_transformers import SentenceTransformer

    texts = ["Night trains in Europe", "東京の夜行列車", "long " * 1000]
    found = unit_length(TextModel(MODEL, "auto").embed(texts).astype(float))
    assert np.einsum("ij,ij->i", found, SentenceTransformer(MODEL).encode(texts)) == pytest.approx(1, abs=1e-3)
