"""A limit that users share, of which one cannot take all."""

from collections.abc import Mapping


def has_room(limit: int, held: Mapping[str, int], user: str, users: int) -> bool:
    """Whether a user may take one more. `held` is what each of the `users` has now.

    Nothing is taken back, so up to half of the limit is kept free for those who hold less than their part of that half.
    """
    total, part = sum(held.values()), max(1, limit // (2 * users or 1))
    owed = part * (users - 1) - sum(min(part, count) for name, count in held.items() if name != user)
    kept = 0 if held.get(user, 0) < part else max(0, min(limit // 2, owed))
    return total + kept < limit
