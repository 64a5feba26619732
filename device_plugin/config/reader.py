"""Turns a file into a Config, or says which line is wrong and what would be right.

Every scalar is read as text and converted to the type of its key. So YAML's own guesses never apply,
such as base 60 for a PCI address or octal for a PCI ID.
"""

import difflib
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

import msgspec
import yaml

from device_plugin.config.schema import Address, Config, GoSection, Section, normal_address
from device_plugin.model.errors import UserError

MAX_BYTES = 1 << 20  # What a ConfigMap can hold.
MAX_VALUES = 20_000  # With aliases expanded.
MAX_DEPTH = 12

_WORDS = {bool: "true or false", str: "text", types.NoneType: "null"}
_FAMILY_KEYS = ("family", "ignoreFamilies")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"cannot read the config {path}: {error.strerror}. "
            "Mount the ConfigMap there, or pass --config with another file."
        ) from error


def parse(data: bytes, families: Collection[str], source: object = "config") -> Config:
    if len(data) > MAX_BYTES:
        raise UserError(f"{source} is larger than the limit of 1 MiB. Pass the agent's config file.")
    reader = _Reader(str(source), families)
    try:
        reader.check_size(data)
        root = yaml.compose(data, Loader=yaml.CBaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = _syntax_problem(error, b"".join(data.splitlines()[line : line + 1]))
        raise UserError(f"{source}, line {line + 1}: {problem}.") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{source} is not text: {error.reason}. Save it as UTF-8.") from error
    config: Config = Config() if root is None or _is_null(root) else reader.value(root, Config, "")
    return config


def _syntax_problem(error: yaml.MarkedYAMLError, line: bytes) -> str:
    if error.problem == "but found another document":
        return "a second document starts here. Remove this `---`, and keep every key in one document"
    if b"\t" in line:
        return f"{error.problem}. YAML allows no tab here: use spaces"
    # ascii() shows what an editor hides, such as a no-break space.
    shown = f" in {line.decode(errors='replace').strip(' ')[:80]!a}" if line else ""
    return f"{error.problem}{shown}. Check its indentation and quotes"


class _Reader:
    def __init__(self, source: str, families: Collection[str]) -> None:
        self._source = source
        self._families = families
        self._values = 0

    def check_size(self, data: bytes) -> None:
        """The C composer recurses without a limit, so look at the flat events first."""
        depth = 0
        for count, event in enumerate(yaml.parse(data, Loader=yaml.CBaseLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or count > 2 * MAX_VALUES:
                self._refuse_size()

    def value(self, node: yaml.Node, kind: Any, path: str) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            self._refuse_size()
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, types.UnionType):
            lists = [choice for choice in arguments if get_origin(choice) is tuple]
            return self.value(node, lists[0] if lists and _is_list(node) else arguments[0], path)
        if origin is tuple:
            if not _is_list(node):  # One value stands for a list of one.
                return (self.value(node, arguments[0], path),)
            return tuple(self.value(item, arguments[0], f"{path}[{i}]") for i, item in enumerate(node.value))
        if origin is dict:
            entries = self._entries(node, path)
            return {key.value: self.value(item, arguments[1], f"{path}.{key.value}") for key, item in entries}
        if _is_section(kind):
            return self._section(node, kind, path)
        return self._scalar(node, kind, path)

    def _section(self, node: yaml.Node, kind: type[Section], path: str) -> Section:
        fold = str.lower if issubclass(kind, GoSection) else str
        fields = {fold(field.encode_name): field for field in msgspec.structs.fields(kind)}
        values = {}
        for key, item in self._entries(node, path):
            where = f"{path}.{key.value}".lstrip(".")
            field = fields.get(fold(key.value))
            if field is None:
                advice = _advice_on_key(key.value, [field.encode_name for field in fields.values()])
                self._refuse(key, f"the key {where[:200]!r} is unknown or not supported. {advice}")
            if field.name in values:
                self._refuse(key, f"the key {where!r} is repeated. Keep one of them.")
            if not _is_null(item):
                values[field.name] = self.value(item, field.type, where)
        for field in fields.values():
            if field.required and field.name not in values:
                self._refuse(node, f"{path} lacks the key {field.encode_name!r}. Add it.")
        try:
            return kind(**values)
        except ValueError as error:
            self._refuse(node, f"{path}.{error}.")

    def _entries(self, node: yaml.Node, path: str) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            self._refuse(node, f"{path or 'the config'} must be a mapping, with lines such as `key: value`.")
        seen = set()
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._refuse(key, "a key must be a word.")
            if key.value in seen:
                where = f"{path}.{key.value}".lstrip(".")
                self._refuse(key, f"the key {where[:200]!r} is repeated. Keep one of them.")
            seen.add(key.value)
            yield key, item

    def _scalar(self, node: yaml.Node, kind: Any, path: str) -> Any:
        choices: Collection[str] = get_args(kind) if get_origin(kind) is Literal else ()
        if path.rpartition(".")[2].partition("[")[0] in _FAMILY_KEYS and kind is str:
            choices = self._families
        if choices:
            expected = f"one of {', '.join(choices)}"
        else:
            expected = get_args(kind)[1].description if get_origin(kind) is Annotated else _WORDS[kind]
        if not isinstance(node, yaml.ScalarNode):
            self._refuse(node, f"{path} must be {expected}, not a list or a mapping.")
        wrong = f"{path} must be {expected}, not {node.value[:80]!r}."
        if choices and node.value not in choices:
            self._refuse(node, f"{wrong} {did_you_mean(node.value, choices)}".strip())
        try:
            value = msgspec.convert(node.value, kind, strict=False)
        except msgspec.ValidationError:
            self._refuse(node, wrong)
        return normal_address(value) if kind == Address else value

    def _refuse(self, node: yaml.Node, problem: str) -> NoReturn:
        raise UserError(f"{self._source}, line {node.start_mark.line + 1}: {problem}")

    def _refuse_size(self) -> NoReturn:
        raise UserError(
            f"{self._source} is past the limit of {MAX_VALUES} values or {MAX_DEPTH} levels. Shorten it."
        )


def did_you_mean(word: str, choices: Collection[str]) -> str:
    """Return a sentence that names the nearest choice, or nothing if none is near."""
    folded = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:100].lower(), folded, n=1)
    return f"Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def _advice_on_key(key: str, valid: list[str]) -> str:
    if homes := [path for path in _key_paths(Config, "") if path.rpartition(".")[2] == key]:
        return f"It belongs at {' or '.join(home if '.' in home else 'the top level' for home in homes)}."
    return did_you_mean(key, valid) or f"Remove it; the keys here are {', '.join(valid)}."


def _key_paths(kind: Any, path: str) -> Iterator[str]:
    if get_origin(kind) is tuple:
        yield from _key_paths(get_args(kind)[0], f"{path}[]")
    elif _is_section(kind):
        for field in msgspec.structs.fields(kind):
            where = f"{path}.{field.encode_name}".lstrip(".")
            yield where
            yield from _key_paths(field.type, where)


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def _is_list(node: yaml.Node) -> bool:
    return isinstance(node, yaml.SequenceNode)


def _is_null(node: yaml.Node) -> bool:
    return (
        isinstance(node, yaml.ScalarNode)
        and not node.style
        and node.value in ("", "~", "null", "Null", "NULL")
    )
