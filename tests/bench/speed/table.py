"""The lines of the table, as text and as JSON."""

from dataclasses import asdict, dataclass, field


@dataclass
class Line:
    """`bar` and `aim` apply to `ratio`, or to `ours` if there is none."""

    work: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None
    ratio: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    aim: float | None = None
    details: dict = field(default_factory=dict)

    @property
    def holds(self):
        """None for a line that has no bar."""
        value = self.ours if self.ratio is None else self.ratio
        if self.at_least is not None:
            return bool(value >= self.at_least)
        return None if self.at_most is None else bool(value <= self.at_most)

    def json(self):
        return asdict(self) | {"holds": self.holds}

    def __str__(self):
        bar = _number(self.at_least, ">= ") + _number(self.at_most, "<= ")
        verdict = {True: "holds", False: "MISSED", None: ""}[self.holds]
        figures = _number(self.ours), _number(self.theirs), self.unit, _number(self.ratio)
        return _columns(self.work, *figures, bar, _number(self.aim), verdict, self.peer)


def faster(work, ours_ms, peer, peer_ms, at_least=None, aim=None, **details):
    ratio = peer_ms / ours_ms
    return Line(work, ours_ms, "ms", peer, peer_ms, ratio, at_least, aim=aim, details=details)


def against(work, ours, unit, peer, theirs, **bar):
    """A line whose ratio is ours over theirs."""
    return Line(work, ours, unit, peer, theirs, ours / theirs, **bar)


def changes(before, after):
    """A table of our own figures in the lines that two reports share."""

    def figures(report):
        rows = report["rows"].items()
        return {(name, line["work"]): line for name, row in rows for line in row["lines"]}

    earlier, columns = figures(before), "{:<46}{:>8}{:>8} {:<8}{:>8}".format
    yield columns("work", "before", "now", "", "change")
    for key, line in figures(after).items():
        if key in earlier:
            was, now = earlier[key]["ours"], line["ours"]
            change = f"{now / was - 1:+.1%}" if was else ""
            yield columns(line["work"], _number(was), _number(now), line["unit"], change)


def _number(value, prefix=""):
    if value is None:
        return ""
    return prefix + (f"{value:.0f}" if abs(value) >= 1000 else f"{round(value, 4):.4g}")


def _columns(*cells):
    return "{:<46}{:>8}{:>8} {:<8}{:>7}{:>9}{:>6}  {:<8}{}".format(*cells).rstrip()


HEADING = _columns("work", "ours", "peer", "", "ratio", "bar", "aim", "", "peer")
