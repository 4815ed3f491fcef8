"""Summarising the results table in sentences: which setting won, by how much, and which keys mattered."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from runner.compare.experiments import grouped
from runner.compare.results import Results, Row
from runner.compare.settings import name_of, shared_labels
from runner.contracts import Config
from runner.text import counted, first_few


def answer(results: Results) -> list[str]:
    """The summary's sentences, of which the first names the winner."""
    metric = results.criterion.metric
    rows, inert = results.scored, keys_without_effect(results)
    if not rows:
        return [f"No run has finished with a {metric}.", *_left_out(results)]
    ties = grouped(rows, lambda row: row.outcome)
    leader, name = rows[0], tie_name(ties[0], inert)
    over = f" over {len(leader.counted)} {leader.over}" if len(leader.counted) > 1 else ""
    score = f"{metric} {mean_and_spread(results.score(leader))}{over}"
    score += ", at each run's best validation" if results.weights == "best" else ""
    if len(ties) == 1 and len(rows) == len(results.settings):
        subject = "All settings gave the same weights, with" if len(rows) > 1 else "The runs have"
        return [f"{subject} {score}.", *_speed(results), *_left_out(results)]
    standing = _standing(results, leader, ties[1][0]) if len(ties) > 1 else "is best"
    sentences, rivals = [f"{name} {standing}, with {score}."], []
    for key in results.keys:
        if key in inert:
            sentences.append(_no_difference(key, rows, ties))
        for ahead, behind in _pairs_to_report(results, key, rows):
            rivals.append({ahead.outcome, behind.outcome})
            lead = f"{key}={ahead.labels[key]} {_lead(results, ahead, behind, behind.labels[key])}."
            sentences.append(_within(ahead.labels | dict.fromkeys([key, *inert], ""), lead))
    if len(ties) > 1 and {leader.outcome, ties[1][0].outcome} not in rivals:
        sentences.insert(1, f"It {_lead(results, leader, ties[1][0], tie_name(ties[1], inert))}.")
    if len(ties) > 1 and min(len(tie[0].counted) for tie in ties) < 2:
        sentences.append("It takes several seeds of each setting to tell a margin from chance.")
    return [*sentences, *_speed(results), *_left_out(results)]


def tie_name(rows: list[Row], inert: Sequence[str]) -> str:
    """A name for settings with the same outcome: the relevant values that they share, or else their own names."""
    shared = shared_labels([row.labels for row in rows]) | dict.fromkeys(inert, "")
    return name_of(shared) or first_few([row.name for row in rows], 2)


def keys_without_effect(results: Results) -> list[str]:
    """The swept keys that made no difference to the weights."""
    ties = grouped(results.scored, lambda row: row.outcome)
    return [key for key in results.keys if _has_no_effect(key, results.scored, ties)]


def mean_and_spread(metric: Config | None) -> str:
    if metric is None:
        return "-"
    if metric["mean"] is None:
        return "nan"
    return f"{metric['mean']:#.4g}".rstrip(".") + ("" if metric["std"] is None else f" ± {metric['std']:.2g}")


def _within(labels: dict[str, str], sentence: str) -> str:
    return f"With {name_of(labels)}, {sentence}" if name_of(labels) else sentence


def _neighbours(key: str, rows: list[Row]) -> list[list[Row]]:
    """The sets of settings that differ in `key` alone, best first."""
    having = [row for row in rows if row.labels[key]]
    return grouped(having, lambda row: tuple(value for other, value in row.labels.items() if other != key))


def _has_no_effect(key: str, rows: list[Row], ties: list[list[Row]]) -> bool:
    """Whether every value of `key` gives every outcome.

    Outcomes that need a key which only one of the values has, such as strategy.mode=async, are not counted.
    """
    values = {row.labels[key] for row in rows} - {""}
    blanks = {row: list(row.labels.values()).count("") for row in rows if row.labels[key]}
    most = max(blanks.values(), default=0)
    plain = [tie for tie in ties if any(blanks.get(row) == most for row in tie)]
    is_tied = len(values) > 1 and all(values <= {row.labels[key] for row in tie} for tie in plain)
    return is_tied and not any(_pairs(key, rows))


def _no_difference(key: str, rows: list[Row], ties: list[list[Row]]) -> str:
    values = list(dict.fromkeys(row.labels[key] for row in rows if row.labels[key]))
    apart = [row for tie in ties if not {one.labels[key] for one in tie} >= {*values} for row in tie if row.labels[key]]
    common = {other: "" for other in rows[0].labels if all(row.labels[other] for row in rows)}
    names = list(dict.fromkeys(filter(None, (name_of(row.labels | common) for row in apart))))
    but = f"Except with {first_few(names)}, " if names else ""
    return f"{but}{key} made no difference to the result: {first_few(values)} gave the same weights, bit for bit."


def _pairs(key: str, rows: list[Row]) -> Iterator[tuple[Row, Row]]:
    """Pairs of settings that differ only in `key` and in their outcome. The first of each is the best of its set."""
    return ((best, row) for best, *others in _neighbours(key, rows) for row in others if row.outcome != best.outcome)


def _pairs_to_report(results: Results, key: str, rows: list[Row]) -> list[tuple[Row, Row]]:
    """The best pair and, if its margin may be noise, a significant pair with the same values or the same winner."""
    pairs = list(_pairs(key, rows))
    alike = [pair for pair in pairs if {row.labels[key] for row in pair} == {row.labels[key] for row in pairs[0]}]
    led = [pair for pair in pairs if pair[0] is pairs[0][0]]
    clear = [pair for pair in (*alike, *led) if _is_significant(results, *pair)]
    return list(dict.fromkeys([*alike[:1], *clear[:1]]))


def _is_tied(results: Results, ahead: Row, behind: Row) -> bool:
    scores = (results.score(row)["mean"] for row in (ahead, behind))
    return ahead.failed_share == behind.failed_share and math.isclose(*scores)


def _standing(results: Results, leader: Row, second: Row) -> str:
    if _is_tied(results, leader, second):
        return "shares the lead"
    may_be_noise = leader.failed_share == second.failed_share and _is_significant(results, leader, second) is False
    return "has the best mean" if may_be_noise else "is best"


def _lead(results: Results, ahead: Row, behind: Row, name: str) -> str:
    if _is_tied(results, ahead, behind):
        return f"is tied with {name}"
    if behind.failed_share > ahead.failed_share:
        return f"leads {name}, of whose {counted(len(behind.runs), 'run')} {behind.failed} failed"
    verdicts = {
        True: ", which is significant at the 5% level",
        False: f", which is within the {ahead.over}' noise",
        None: "",
    }
    margin = abs(results.score(ahead)["mean"] - results.score(behind)["mean"])
    return f"leads {name} by {margin:.2g}{verdicts[_is_significant(results, ahead, behind)]}"


def _is_significant(results: Results, ahead: Row, behind: Row) -> bool | None:
    """Whether a two-sample t-test finds the margin significant. None if a setting has only one run."""
    ours, theirs, counts = results.score(ahead), results.score(behind), (len(ahead.counted), len(behind.counted))
    if min(counts) < 2:
        return None
    error = math.hypot(ours["std"] / math.sqrt(counts[0]), theirs["std"] / math.sqrt(counts[1]))
    return abs(ours["mean"] - theirs["mean"]) > critical_t(sum(counts) - 2) * error


def critical_t(freedom: int) -> float:
    """Student's two-sided 5% point, by its Cornish-Fisher series. Importing scipy would take longer than comparing."""
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3 + 1.59 / freedom**4


def _speed(results: Results) -> Iterator[str]:
    """Compare the speed of the best setting's smallest layout with that of its fastest other layout."""
    for base, *others in results.layouts[:1]:
        fastest = max(others, key=lambda row: row.times["rows_per_second"])
        shared = shared_labels([base.labels, fastest.labels])
        ours, theirs = (name_of(row.labels | dict.fromkeys(shared, "")) for row in (fastest, base))
        if speedup := fastest.times["speedup"]:
            aside = ", the fastest other layout," if len(others) > 1 else ""
            yield _within(shared, f"{ours}{aside} ran at {speedup:.2f}× the speed of {theirs}.")


def _left_out(results: Results) -> Iterator[str]:
    if failed := sum(row.failed for row in results.settings):
        yield f"{counted(failed, 'run')} failed or diverged. A setting ranks below all that failed less often."
    statuses = Counter(run.summary.get("status") for run in results.runs)
    if pending := [f"{count:,} {status}" for status, count in statuses.items() if status not in ("finished", "failed")]:
        yield f"Runs that have not finished are not counted: {', '.join(pending)}."
