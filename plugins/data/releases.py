"""A stored run reads its files by the rules of its own release, which `data.read_as_release` names."""

FIRST = "0.1"
EARLIER = (FIRST, "0.2")
