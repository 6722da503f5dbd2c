"""The control group: the users who get the trending list, so that the others can be compared with them."""

from collections.abc import Iterator
from hashlib import md5

import numpy as np
import pyarrow as pa

from sparkugc.engine.blocks import Array, Arrays
from sparkugc.engine.ids import to_text
from sparkugc.retrieval.scan import Catalogue, ColumnScorer, ListOptions, UserBatch, rank_groups

CONTROL = "control"


def control_fractions(user_ids: pa.Array) -> Array:
    """A user is in the group if theirs is below its share. It depends on the id alone, and any SQL can compute it."""
    digests = (md5(f"{CONTROL} {text}".encode(), usedforsecurity=False).digest()[:4] for text in to_text(user_ids))
    return np.frombuffer(b"".join(digests), ">u4") / 2**32


def control_groups(source: int, options: ListOptions, batch: UserBatch, catalogue: Catalogue) -> Iterator[Arrays]:
    """Rows as `rank_groups` gives them, with this source."""
    strangers = batch.with_users(scored=np.zeros(len(batch), bool))
    for listed in rank_groups(ColumnScorer("fallback"), options, strangers, catalogue):
        yield listed | {"source": np.full_like(listed["source"], source)}
