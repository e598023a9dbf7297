"""Reading YAML with every scalar as a string, so that `no` and `007` remain names."""

from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import UserError
from ...utils.file_io import read_text

_MAX_BYTES = 8 << 20


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML silently keeps the last of two equal keys."""
        keys = set()
        for key_node, _ in node.value:
            if isinstance(key_node.value, str):
                if key_node.value in keys:
                    problem = f"the key {key_node.value!r} is repeated"
                    raise yaml.MarkedYAMLError(None, None, problem, key_node.start_mark)
                keys.add(key_node.value)
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Aliases of aliases grow exponentially when they are traversed."""
        is_alias = self.check_event(yaml.AliasEvent)
        mark = self.peek_event().start_mark
        node: Any = super().compose_node(parent, index)
        if is_alias and not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(None, None, "only strings may be aliased", mark)
        return node


def read_yaml(path: str | Path) -> Any:
    """Return nested dicts, lists and strings, or raise `UserError` with the faulty line."""
    if Path(path).stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over the limit of {_MAX_BYTES >> 20} MB for a YAML file.")
    try:
        return yaml.load(read_text(path), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path} is not valid YAML{line}: {error.problem}. Indent with spaces, and quote text "
            "that has special characters."
        ) from error
    except (RecursionError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} is not valid YAML. Save it as plain UTF-8 text.") from error
