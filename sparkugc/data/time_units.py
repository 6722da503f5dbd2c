"""Times that were stored in another unit than they are read in. They would all pass the date cut, or none would."""

from pyspark.sql import Column
from pyspark.sql import functions as F

from sparkugc.data.log import MICROS_A_DAY, SECONDS_A_DAY
from sparkugc.errors import InputError

# Read in a unit that is a thousand times too small, any time up to 2057 falls within this many days of 1970's start.
DAYS_OF_1970 = 32
YEAR_10000 = 253_402_300_800 * 10**6
QUARTER_HOUR = 900 * 10**6
# A device whose clock was reset also writes such times, but not more often than this.
MOST_STRAY_SHARE, MOST_STRAY_ROWS = 0.001, 10
# From 1982 to 2064.
SPREADSHEET_DAYS = (30_000, 60_000)


def is_in_wrong_unit(time: Column) -> Column:
    """The first second of 1970, in any zone, and the end of 9999 are what programs write for "unknown" and "never"."""
    in_1970 = time.between(-MICROS_A_DAY, DAYS_OF_1970 * MICROS_A_DAY) & (
        F.pmod(time + 10**6, F.lit(QUARTER_HOUR)) > 2 * 10**6
    )
    return in_1970 | (time > YEAR_10000 + MICROS_A_DAY)


def check_unit(setting: str, wrong: int, rows: int, seconds: float) -> None:
    """`wrong` of the table's rows have such a time, and `seconds` since 1970 is one of them."""
    if wrong > MOST_STRAY_SHARE * rows and (wrong > MOST_STRAY_ROWS or 2 * wrong >= rows):
        raise _refusal(setting, f"{wrong:,} of {rows:,} rows have", seconds)


def check_span(setting: str, cut: int, oldest: float | None, youngest: float | None) -> None:
    """From the ages of a table's rows."""
    first, last = (cut / 10**6 - (age or 0) * SECONDS_A_DAY for age in (oldest, youngest))
    if -SECONDS_A_DAY <= first <= last <= DAYS_OF_1970 * SECONDS_A_DAY:
        raise _refusal(setting, "every row has", last)


def _refusal(setting: str, subject: str, seconds: float) -> InputError:
    if SPREADSHEET_DAYS[0] < seconds < SPREADSHEET_DAYS[1]:
        return InputError(
            f"{setting} holds numbers such as {seconds:.0f}, which look like a spreadsheet's days and not "
            "like seconds since 1970. Export the times as ISO 8601 text."
        )
    found, example = "in January 1970", "seconds were stored as milliseconds"
    if seconds > DAYS_OF_1970 * SECONDS_A_DAY:
        found, example = "after the year 9999", "milliseconds were stored as seconds"
    return InputError(
        f"{setting}: {subject} a time {found}. That is a wrong unit, as when {example}. "
        f"Convert the times, or set {setting} = false if they are none."
    )
