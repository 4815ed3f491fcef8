"""A run's best score, under the same names in every logger."""

from runner.contracts import Config


def best_score(summary: Config) -> Config:
    best = summary.get("best")
    return {f"best/{best['metric']}": best["value"], "best/step": best["step"]} if best else {}
