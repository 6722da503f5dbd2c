"""The names that the output folder is made of."""

OUTCOMES = "outcomes"
TABLES = (
    "recommendations", "fallback", "similar_items", "recommended_creators", "feeds", "feed_fallback",
    "popularity", "coverage", "role_similarity", "cooccurrence",
    "user_vectors", "item_vectors", "unusual_accounts",
    OUTCOMES, "evaluation", "evaluation_summary", "evaluation_comparisons", "runs",
)  # fmt: skip

JOURNAL, ERASURE, GRADES, REPORTS = "_journal.json", "_erasure", "_grades", "reports"
# A hash of each user that the last erasure named.
ERASED_USERS = "_erased_users.json"
SITE_REPORT = f"{REPORTS}/site.html"

# What a run stores of its items beside its tables.
ITEM_FACTS, TITLES = "item_facts", "titles"

# The tables of lists, each with the columns that say whose a list is.
LIST_TABLES: dict[str, list[str]] = {
    "recommendations": ["user_id"],
    "fallback": [],
    "similar_items": ["item_id"],
    "recommended_creators": ["user_id"],
    "feeds": ["feed", "feed_group", "user_id"],
    "feed_fallback": ["feed", "feed_group"],
}
# The table whose publication ends an earlier one, so that none lingers after its setting is switched off.
# Any that is not named here ends with its model. Outcomes could not be worked out again, so nothing ends them.
ENDED_BY: dict[str, str | None] = {**dict.fromkeys(LIST_TABLES, "recommendations"), OUTCOMES: None}
# Wherever a row has an id in one of these, it is about that user or item.
USER_COLUMNS, ITEM_COLUMNS = ("user_id", "creator_id"), ("item_id", "given_item_id", "similar_item_id")


def report_file(run_id: str) -> str:
    return f"{REPORTS}/{run_id}.html"
