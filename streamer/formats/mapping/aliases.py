"""The common names of each field in other systems' logs."""

import functools
import re
from collections.abc import Sequence
from typing import Any

# Each field's normalized aliases, separated by spaces, in order of preference.
FIELD_ALIASES = {
    "user_id": "userid user uid customerid visitorid memberid reviewerid clientid customer useridx",
    "item_id": "itemid item iid movieid productid articleid trackid songid videoid bookid contentid newsid sku asin "
    "stockcode isbn product movie recommendeditem recommendeditemid itemidx",
    "timestamp": "timestamp datetime eventtime eventtimestamp ts timestampms servedat createdat occurredat unixtime "
    "unixreviewtime invoicedate time date",
    "request_id": "requestid recommendationid",
    "event": "event eventtype eventname feedbacktype interactiontype action",
    "value": "value eventvalue rating weight",
    "items": "items itemids itemidlist itemlist recommendations recommendeditems recs impression impressions",
    "ranks": "ranks positions",
    "scores": "scores",
    "baseline_scores": "baselinescores",
    "rank": "rank position pos rnk ranking recrank itemrank",
    "score": "score prediction predictedscore predictedrating pred est",
    "baseline_score": "baselinescore",
    "model": "model algorithm algo modelname recommender",
}


@functools.lru_cache(4096)
def normalize_name(name: str) -> str:
    """Returns `name` in lower case, without punctuation and without RecBole's type suffix, as in `user_id:token`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().lower())


def find_by_alias(aliases: str, names: Sequence[Any]) -> Any:
    """Returns the one of `names` that matches the earliest of the space-separated `aliases`, or None."""
    return _find_by_alias_cached(aliases, tuple(names))


@functools.lru_cache(256)
def _find_by_alias_cached(aliases: str, names: tuple[Any, ...]) -> Any:
    names_by_normalized = {normalize_name(name): name for name in reversed(names) if isinstance(name, str)}
    return next((names_by_normalized[alias] for alias in aliases.split() if alias in names_by_normalized), None)
