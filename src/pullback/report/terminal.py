"""Print a defence's results in a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from pullback.defense import Defense
    from pullback.evaluation.contest import Contestant
    from pullback.evaluation.hardening import Comparison

_MUCH = 0.03  # of accuracy
_MAX_LINES = 30


def plain(value: Any) -> Text:
    """Show a user's text as text: no markup, and no control codes for the terminal to obey."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value)))


def say(console: Console, message: str) -> None:
    """Print one unbroken line."""
    console.print(plain(message), soft_wrap=True)


def table(
    console: Console, title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Print a table, with a name and then figures in each row."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for position, name in enumerate(header):
        grid.add_column(plain(name), justify="right" if position else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    console.print()
    console.print(plain(title), style="bold")
    console.print(grid)


def share(marks: Any) -> str:
    """Format the mean of a boolean array."""
    return f"{marks.mean():.1%}"


def show(console: Console, result: Comparison) -> None:
    """Print accuracy, certificates, flags and units, and any warning that they call for."""
    defense, card, epsilon = result.defense, result.scorecard, result.defense.epsilon_
    constant = share(result.constant_right)
    table(
        console,
        f"Accuracy on {len(card.y):,} test rows, at epsilon {epsilon:.3g}",
        ["Model", "Clean", "Certified"],
        [
            [result.name, share(card.right), share(card.certified(epsilon))],
            [result.bare_name, share(result.bare_right), "no proof"],
            [f"Constant answer, {result.constant}", constant, constant],
        ],
    )
    radii = [epsilon * step for step in (0, 0.25, 0.5, 1, 1.5, 2)]
    table(
        console,
        "Certified accuracy: right, not flagged, and proved to stay so or be flagged",
        ["Radius", *(f"{radius:.3g}" for radius in radii)],
        [["Certified", *(share(card.certified(radius)) for radius in radii)]],
    )
    _classes(console, result)
    rates = card.flag_rates()
    causes = {
        "Far from the manifold": rates["far"],
        "Model and manifold disagree": rates["disputed"],
        "Unseen category, gap or infinity": rates["unreadable"],
        "Any": rates["flagged"],
    }
    if defense.estimator_ is None:
        del causes["Model and manifold disagree"]
    table(
        console,
        "Flagged test rows",
        ["Cause", "Share"],
        [[c, f"{r:.1%}"] for c, r in causes.items()],
    )
    _units(console, defense)
    for warning in _warnings(result):
        console.print()
        console.print(plain(warning), style="yellow")


def show_contest(console: Console, contest: list[Contestant]) -> None:
    """Print the results of an attack, and what they mean."""
    from pullback.evaluation.contest import headline, verdicts

    table(console, *headline(contest))
    console.print()
    for line in verdicts(contest):
        console.print(plain(line), style="bold")


def _classes(console: Console, result: Comparison) -> None:
    card = result.scorecard
    columns = result.bare_right, card.right, card.certified(result.defense.epsilon_)
    groups = {label: card.y == label for label in sorted(set(card.y.tolist()), key=str)}
    labels, title = list(groups), "By class"
    if len(labels) > _MAX_LINES:
        labels = sorted(labels, key=lambda label: card.right[groups[label]].mean())[:_MAX_LINES]
        title = f"The {_MAX_LINES} classes with the lowest recall, of {len(groups):,}"
    rows = [
        [c, f"{groups[c].sum():,}", *(share(part[groups[c]]) for part in columns)] for c in labels
    ]
    table(console, title, ["Class", "Rows", "Bare recall", "Recall", "Certified"], rows)


def _units(console: Console, defense: Defense) -> None:
    codec, epsilon = defense.guard_.codec, defense.epsilon_
    usual, threat = codec.usual, defense.guard_.threat
    if threat.is_relative or threat.norm == 0:
        budget = "each within its max_change" if threat.is_relative else f"{epsilon:g} at a time"
        console.print()
        say(console, f"The attacker changes {threat.mutable.sum():,} columns, {budget}.")
        return
    above, below = codec.scale.reach(usual, epsilon)[1], codec.scale.reach(codec.high, epsilon)[0]
    rows = []
    for column in (c for c in codec.schema.numeric if threat.mutable[c] and not threat.switches[c]):
        change = f"±{above[column] - usual[column]:.3g}"
        if codec.scale.knee[column]:
            top = codec.high[column]
            change += f" at {usual[column]:.6g}; {below[column] - top:.3g} at {top:.6g} *"
        rows.append([codec.schema.name(column), change])
    if not rows:
        if not threat.switches.any():
            console.print("\nNo column can change, so the radius covers nothing.")
        return
    title = f"Epsilon {epsilon:.3g} in the columns' own units, if one column changes alone"
    if len({row[1] for row in rows}) == 1 and len(rows) > 1:
        table(console, title, ["Column", "Change"], [["Any", rows[0][1]]])
        return
    table(console, title, ["Column", "Change"], rows[: 2 * _MAX_LINES])
    if len(rows) > 2 * _MAX_LINES:
        console.print(f" and {len(rows) - 2 * _MAX_LINES:,} more; see defense.scale_")
    if codec.scale.knee.any():
        console.print(" * Heavy-tailed: the change grows with a row's distance from the median.")


def _warnings(result: Comparison) -> Iterable[str]:
    card = result.scorecard
    cost = result.bare_right.mean() - card.right.mean()
    if cost > _MUCH and result.name == "Defence":
        yield (
            f"Hardening costs {100 * cost:.1f} points of clean accuracy. "
            "A smaller --epsilon costs less, unless the classes overlap."
        )
    if card.certified(result.defense.epsilon_).mean() <= result.constant_right.mean():
        yield "At this epsilon the defence certifies no more rows than a constant answer does."
    for label in sorted(set(card.y.tolist()), key=str):
        rows = card.y == label
        if rows.sum() >= 20 and card.right[rows].mean() < result.bare_right[rows].mean() / 2:
            yield f"Hardening loses over half the recall of class {label}; try a smaller --epsilon."
    rates = card.flag_rates()
    if rates["far"] > 3 * result.defense.false_alarm_rate + 3 / len(card.y):
        yield "More test rows are far from the manifold than expected: they differ from training."
