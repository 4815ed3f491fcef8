"""With these, a wrong setting is refused before any process starts."""

from runner.config.schema import Count, Schema


class Gated(Schema):
    width: Count


class Blocks(Schema):
    rows: Count


SCHEMAS = {"lockstep_example.gated.Gated": Gated, "lockstep_example.blocks.Blocks": Blocks}
