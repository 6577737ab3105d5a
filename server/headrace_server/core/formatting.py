"""Numbers as people read them. pages/parts.js writes them the same way."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"


def short(amount: float) -> str:
    for unit, scale in ("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3):
        if amount >= 0.9995 * scale:
            return f"{amount / scale:.3g} {unit}" if amount < 1e15 else f"{amount / scale:,.0f} {unit}"
    return f"{amount:.3g}"


def size(count: float) -> str:
    power = min(4, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count:.0f} B"


def duration(seconds: float) -> str:
    for unit, scale in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.0f} s"
