"""What a refresh reads: the condensed log and the events since, or the whole log where those would not do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from pyspark.sql import DataFrame, SparkSession

from sparkugc.config.schema import Settings
from sparkugc.data.build import micros
from sparkugc.data.condensed import read_since
from sparkugc.data.reading.inputs import Inputs
from sparkugc.errors import InputError, SpellingError
from sparkugc.output.model_store import StoredModel
from sparkugc.pipeline.executors import check_device
from sparkugc.pipeline.stored_models import TextVectors, use_model
from sparkugc.progress import log

# Each of the two modules uses the other.
lazy from sparkugc.pipeline.api import Community


def refreshed(
    spark: SparkSession,
    settings: Settings,
    stored: StoredModel,
    at: datetime,
    given: Mapping[str, DataFrame],
    added: Sequence[TextVectors],
    needs_all_items: bool,
    had_members: bool,
) -> Community:
    """The site as of `at`, with this model."""

    def opened(inputs: Inputs | None) -> Community:
        community = Community(settings=settings, spark=spark, inputs=inputs, at=at, had_members=had_members, **given)  # type: ignore[arg-type]
        try:
            community.features.given = replace(community.features.given, half_life=stored.log.get("half_life"))
            use_model(community, stored, added)
            if settings.refresh.active_days and not community.dataset.log.has_times:
                raise InputError("refresh.active_days needs times, and the log has none. Drop it.")
        except BaseException:
            community.close()
            raise
        return community

    check_device(spark, settings)
    lacks_items = needs_all_items and "dropped_items" in stored.tables
    is_usable = stored.log and stored.log["cut"] <= micros(at) and not lacks_items
    if is_usable and (inputs := read_since(spark, settings, given, stored.log, stored.tables)):
        try:
            community = opened(inputs)
        except SpellingError:
            # The condensed log lacks the excluded users and the old items, so a rule's id may only seem misspelt.
            log.info("A rule names an id that resembles another, so the log is read whole.")
            return opened(None)
        if not (stored.log["shows_dropped"] and community.ranker.may_run_short):
            return community
        community.close()
        log.info("Some list needs items that the model's pool lacks, so the log is read whole.")
    elif "cut" in stored.log or stored.figures.get("cut"):
        log.info("What the night has stored does not serve these settings and rules, so the log is read whole.")
    return opened(None)


def whole_log_tables(settings: Settings) -> list[str]:
    """The lists that are switched on, and that a log without its dropped items cannot give."""
    lengths = {"similar_items": settings.recommend.similar_items, "recommended_creators": settings.recommend.creators}
    return [name for name, length in lengths.items() if length]
