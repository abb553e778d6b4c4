"""Metric formulas for callers who have popularity counts instead of a log."""

import math
from collections.abc import Hashable, Mapping, Sequence


def novelty[Item: Hashable](
    items: Sequence[Item], popularity: Mapping[Item, float], total_users: int, default_popularity: float | None = 1
) -> float | None:
    """Returns the novelty of one list: the mean of ln(total_users / popularity) over its distinct items.

    Args:
        items: The listed item ids. A duplicate counts once.
        popularity: For each item, the number of users who have interacted with it. A positive value below 1 counts
            as 1.
        total_users: The number of all users.
        default_popularity: The popularity of an item that is missing from `popularity` or has the value 0. With None,
            such an item adds nothing to the sum, but still counts in the divisor.

    Returns:
        The novelty in nats, or None if `items` is empty or `total_users` is less than 1.

    >>> round(novelty([1, 5, 3], {1: 80, 2: 50, 3: 30, 4: 20, 5: 5}, 100), 6)
    1.474283
    """
    user_counts = [popularity.get(item) or default_popularity for item in dict.fromkeys(items)]
    if not user_counts or total_users < 1:
        return None
    return sum(math.log(total_users / max(count, 1)) for count in user_counts if count is not None) / len(user_counts)
