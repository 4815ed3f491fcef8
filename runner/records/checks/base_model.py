"""The pretrained model that a run began from, as its model's `describe_base` gave it: a name, a revision and a hash."""

from runner.contracts import Config


def pinned(node: Config, summary: Config) -> Config:
    """The model's settings with the revision that the run had, since a model on a hub moves on."""
    base = summary.get("base_model")
    if base and node.get("name") == base["name"] and "revision" in node and node["revision"] is None:
        return {**node, "revision": base["revision"]}
    return node


def base_difference(ours: Config, theirs: Config) -> str | None:
    """Between two summaries or sets of facts, if both describe a base."""

    def described(base: Config) -> str:
        at = f" at revision {base['revision']}" if base["revision"] else ""
        return f"{base['name']}{at} with hash {base['hash']}"

    old, new = ours.get("base_model"), theirs.get("base_model")
    return f"{described(new)}, against {described(old)}" if old and new and old["hash"] != new["hash"] else None
