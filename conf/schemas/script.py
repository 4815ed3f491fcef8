from runner.config.schema import Count, Schema


class Script(Schema):
    layout = ("overridden",)
    path: str
    arguments: list[str | int | float | bool | None]
    fit: Count
    overridden: list[str] | None


SCHEMAS = {"runner.engine.script.module": Script}
