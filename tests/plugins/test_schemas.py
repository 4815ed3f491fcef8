import inspect

import pytest
from hydra.utils import get_object

from runner.conf.schemas import SCHEMAS
from runner.config.build import HYDRA_KEYS
from runner.config.composition.compose import OPEN
from runner.config.schema import SWITCHES, Schema
from tests.support.user_code.plugin_parts import choices

GROUPS = ("model", "data", "task", "optimizer", "scheduler", "strategy", "sharding", "scaling", "cluster", "logger")
NODES = {f"{group}={name}": node for group in GROUPS for name, node in choices(group).items()}
del NODES["data=script"]  # It has no settings, and counts as the user's own data.
OFFERED = {
    "input_shape",
    "num_outputs",
    "data",
    "params",
    "tokenizer",
    "image_processor",
    "listed",
    "chosen_task",
    "configured_task",
    "encoding",
    "new_rows",
}


def test_every_schema_belongs_to_a_choice():
    assert set(SCHEMAS) == {node["_target_"] for node in NODES.values()}


@pytest.mark.parametrize("choice", NODES)
def test_schema_file_and_signature_agree(choice):
    node = NODES[choice]
    schema = SCHEMAS[node["_target_"]]
    # The only interpolations in these files are counts.
    settings = {
        key: 2 if str(value).startswith("${") else value for key, value in node.items() if key not in HYDRA_KEYS
    }
    switches = SWITCHES.get(choice.partition("=")[0], Schema)  # The engine reads these.
    switches.model_validate({key: settings.pop(key) for key in switches.model_fields if key in settings})
    schema.model_validate(settings)
    parameters = inspect.signature(get_object(node["_target_"])).parameters
    arguments = {name for name, one in parameters.items() if one.kind is not one.VAR_KEYWORD} - OFFERED
    arguments |= {"monitor_mode"} & set(settings)  # The engine reads it.
    if node["_target_"].startswith("torch."):
        assert set(settings) <= set(schema.model_fields) <= arguments
    elif any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        assert arguments <= set(settings) <= set(schema.model_fields)
    else:
        unlisted = {key for key in arguments if f"{choice.partition('=')[0]}.{key}=" in OPEN}  # These need no +.
        assert set(settings) | unlisted == set(schema.model_fields) == arguments
