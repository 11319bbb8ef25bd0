"""In-place edits of YAML or JSON text that leave every other byte unchanged.

A round trip through ruamel.yaml re-indents the file, and drops the comments that follow a deleted
entry, so edits are spliced into the text at the positions that the parser reports.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode

_LINE_END = re.compile(r"\r\n?|\n|\Z")


class _Composer(yaml.BaseLoader):
    def compose_node(self, parent: Node | None, index: Any) -> Node:
        """Return an alias as a scalar node at its own text position, not at its anchor's."""
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias = self.get_event()
        return ScalarNode("alias", alias.anchor, alias.start_mark, alias.end_mark)


def get_child(node: Node | None, key: str) -> Any:
    """Return the value node of `key` in the mapping `node`, or None."""
    pairs = node.value if isinstance(node, MappingNode) else []
    return next((value for name, value in pairs if name.value == key), None)


class Document:
    """Find nodes from `root`, record edits (inner nodes first), then call `render_text`."""

    def __init__(self, text: str) -> None:
        self._text, self._newline = text, _LINE_END.findall(text)[0] or "\n"
        self.root = yaml.compose(text.replace("\t", " "), _Composer)
        self._is_json = text.lstrip("\ufeff \t\r\n").startswith("{")
        self._edits: list[tuple[int, int, str]] = []

    def render_text(self) -> str:
        parts, position = [], 0
        for start, end, new in sorted(self._edits, key=lambda edit: edit[0]):
            parts += [self._text[position:start], new.replace("\n", self._newline)]
            position = end
        return "".join(parts) + self._text[position:]

    def replace_node(self, node: Node, value: object) -> None:
        self._edits.append(
            (node.start_mark.index, self._find_end(node), self._format_inline(value))
        )

    def set_value(self, mapping: MappingNode, key: str, value: object, add: bool = False) -> None:
        """Set `key` in `mapping`. With `add`, append it even if the original text has that key."""
        first = mapping.value[0][0]
        start = first.start_mark.index - first.start_mark.column
        one_line = mapping.flow_style and bool(self._text[start : first.start_mark.index].strip())
        indent = "\n" + " " * first.start_mark.column
        formatted = self._format_value(
            value, None if one_line else indent, bool(mapping.flow_style)
        )
        for name, node in mapping.value:
            if name.value == key and not add:
                self._edits.append((name.end_mark.index, self._find_end(node), f":{formatted}"))
                return
        end, entry = self._find_end(mapping.value[-1][1]), f"{self._format_inline(key)}:{formatted}"
        if mapping.flow_style:
            self._edits.append((end, end, f",{' ' if one_line else indent}{entry}"))
        else:
            self._edits.append((self._find_line_end(end), self._find_line_end(end), indent + entry))

    def append_entry(self, sequence: yaml.SequenceNode, entry: Mapping[str, object]) -> None:
        """Add a mapping to a sequence that is not empty."""
        end = self._find_end(sequence.value[-1])
        if sequence.flow_style:
            self._edits.append((end, end, f", {self._format_inline(entry)}"))
            return
        indent, end = "\n" + " " * sequence.start_mark.column, self._find_line_end(end)
        self._edits.append(
            (end, end, f"{indent}- {self._format_value(entry, indent, False).lstrip()}")
        )

    def update_mapping(
        self,
        mapping: MappingNode,
        key: str,
        old: Mapping[str, object],
        new: Mapping[str, object],
        previous_names: Mapping[str, str],
    ) -> None:
        """Make the mapping under `key` hold `new`, editing only the entries that differ.

        `previous_names` maps a key of `new` to its key in `old`; other keys are new entries.
        """
        node = get_child(mapping, key)
        in_place = (
            isinstance(node, MappingNode) and not node.flow_style and not get_child(node, "<<")
        )
        if not in_place or not new:
            self.set_value(mapping, key, new)
            return
        new_names = {before: after for after, before in previous_names.items()}
        for name, value in node.value:
            if name.value in new_names:
                if (new_name := new_names[name.value]) != name.value:
                    self.replace_node(name, new_name)
                if new[new_name] != old[name.value]:
                    self.set_value(node, name.value, new[new_name])
            else:
                start = name.start_mark.index - name.start_mark.column - 1
                start -= self._text.startswith("\r\n", start - 1)
                self._edits.append((start, self._find_line_end(self._find_end(value)), ""))
        for name, value in new.items():
            if not get_child(node, previous_names.get(name, "")):
                self.set_value(node, name, value, add=True)

    def _format_value(self, value: object, indent: str | None, flow: bool) -> str:
        """Return the text after a key's colon. With `indent`, each mapping entry has a line."""
        if not isinstance(value, Mapping) or not value or indent is None:
            return f" {self._format_inline(value)}"
        entries = [
            f"{indent}  {self._format_inline(k)}: {self._format_inline(v)}"
            for k, v in value.items()
        ]
        return f" {{{','.join(entries)}{indent}}}" if flow else "".join(entries)

    def _format_inline(self, value: object) -> str:
        if self._is_json:
            return json.dumps(value, ensure_ascii=False)
        style: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": 2**30}
        return yaml.safe_dump([value], allow_unicode=True, **style).strip()[1:-1]

    def _find_end(self, node: Node) -> int:
        """Return the index after `node`. A block's end mark would include later comments."""
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            node = node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]
        start, end = node.start_mark.index, node.end_mark.index
        return start + len(self._text[start:end].rstrip())

    def _find_line_end(self, index: int) -> int:
        return next(_LINE_END.finditer(self._text, index)).start()
