"""A community's model in the form that goes to the lake, and such a model put to use on a later log."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from sparkugc.data.condensed import condensed_tables, describe_log
from sparkugc.engine.engine import Blocks
from sparkugc.engine.spark import Rows
from sparkugc.errors import InputError
from sparkugc.features.text_vectors import is_same_model
from sparkugc.models import tables
from sparkugc.models.base import Fitted
from sparkugc.models.blend.older_history import OLDER_TABLES
from sparkugc.models.registry import recommender_for
from sparkugc.models.warm_start import content_settings, fingerprint
from sparkugc.output.model_store import StoredModel

if TYPE_CHECKING:
    from sparkugc.pipeline.api import Community

# The stored tables of which a condensed log has a copy with its kept items alone, as kept_NAME.
NARROWED = ("item_state", "item_totals", "cooccurrence", "text_vectors")


class TextVectors(NamedTuple):
    kind: str
    rows: Rows
    probe: list[int]  # of the text model that made them

    @classmethod
    def of(cls, stored: StoredModel) -> list[Self]:
        rows = stored.tables.get("text_vectors")
        return [] if rows is None else [cls("text_vectors", rows, stored.figures["text_probe"])]


def to_stored(community: Community, published: Collection[str] = ()) -> StoredModel:
    """The model less the tables that are in the lake already, with the condensed log."""
    if community.stored:
        return community.stored
    dataset, model, features, settings = community.dataset, community.model, community.features, community.settings
    rows: dict[str, Rows] = {name: community.rows(name) for name in model.tables if name not in published}
    figures = {**model.figures, "settings": fingerprint(settings)}
    if community.uses_content:
        rows |= tables.content_tables(dataset, features)
        figures |= {"text_probe": community.text_probe, "embedding_width": dataset.log.embedding_width}
    if not dataset.log.has_times:
        return StoredModel(model.name, rows, figures)
    recommender = recommender_for(model.name)
    condensed = recommender.condense(model, features, settings, [view.log for view in community.feeds.views])
    rows |= condensed_tables(dataset, condensed.only("kept"))
    if condensed.sources:
        blocks = model.blocks + (features.text_vectors if community.embeds_text else Blocks())
        kept = tables.narrowed(dataset, blocks.only(*NARROWED), dataset.engine.share(condensed.only("kept")))
        narrowed = [name for name in NARROWED if name != "text_vectors" or community.embeds_text]
        older = [name for name in OLDER_TABLES if name != "outside_content" or recommender.uses_content(model)]
        rows |= {f"kept_{name}": tables.by_id(dataset, name, kept) for name in narrowed}
        rows |= {name: tables.by_id(dataset, name, condensed) for name in older}
        if (groups := community.feeds.older_groups(condensed)).sources:
            rows["older_groups"] = tables.by_id(dataset, "older_groups", groups)
    described = describe_log(dataset, community.inputs, settings, condensed.figures)
    return StoredModel(model.name, rows, figures, described | {"half_life": features.trending.figures["half_life"]})


def use_model(community: Community, stored: StoredModel, added: Sequence[TextVectors] = ()) -> None:
    """Rank with a model from the lake instead of fitting one."""
    recommender, community.stored = recommender_for(stored.name), stored
    wanted = {
        *recommender.ranking_tables,
        *(recommender.vector_tables if community.settings.recommend.creators else ()),
    }
    if community.has_dropped_items:
        kept = {name: stored.tables[f"kept_{name}"] for name in NARROWED if f"kept_{name}" in stored.tables}
        stored, wanted = (
            replace(stored, tables={**stored.tables, **kept}),
            {*recommender.ranking_tables, *OLDER_TABLES, "older_groups"},
        )
    community.model, features = _loaded(community, stored, wanted), community.features
    if recommender.uses_content(community.model):
        _check_content(community, stored.figures)
        axes = tables.to_blocks(community.dataset, "content_axes", {"content_axes": stored.tables["content_axes"]})
        features.given = replace(features.given, content_axes=axes)
    use_text_vectors(community, [*TextVectors.of(stored), *added])


def start_from(community: Community, stored: StoredModel) -> None:
    """Let fitting go on from an earlier date's model, if its settings fit."""
    if stored.figures.get("settings") == fingerprint(community.settings):
        community.start = _loaded(community, stored, recommender_for(stored.name).starting_tables)


def use_text_vectors(community: Community, earlier: Sequence[TextVectors]) -> None:
    """Those that the same text model has made are not made again."""
    usable = {each.kind: each.rows for each in earlier if is_same_model(each.probe, community.text_probe)}
    cached = tables.to_blocks(community.dataset, "text_cache", usable)
    community.features.given = replace(community.features.given, text_vectors=cached)


def _check_content(community: Community, figures: Mapping[str, Any]) -> None:
    width, changed = community.dataset.log.embedding_width, None
    if (then := figures["settings"]["content"]) != content_settings(community.settings):
        changed = f"the content settings {then}"
    elif not is_same_model(figures["text_probe"], community.text_probe):
        changed = "another version of content.model"
    elif width and figures["embedding_width"] not in (0, width):
        changed = f"embeddings of {figures['embedding_width']:,} numbers, and not {width:,}"
    if changed:
        raise InputError(f"The stored model was trained with {changed}. Go back to that, or train anew with `run`.")


def _loaded(community: Community, stored: StoredModel, wanted: Collection[str]) -> Fitted:
    rows, blocks = {name: table for name, table in stored.tables.items() if name in wanted}, Blocks()
    if rows:
        with community.progress.stage("read model"):
            blocks = tables.to_blocks(community.dataset, "stored_model", rows)
    return Fitted(stored.name, list(rows), blocks, stored.figures, is_stored=True)
