"""Reads containers and uint8 arrays out of a pickle file without unpickling it.

The opcodes are only parsed. Nothing that the file names is imported or called: a call becomes an inert record, from
which `uint8_array` takes a shape and bytes.
"""

import pickletools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_LITERALS = {
    *["BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "GLOBAL"],
    *["BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"],
    *["BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"],
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_IGNORED = {"PROTO", "FRAME", "STOP", "READONLY_BUFFER"}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


@dataclass
class _Call:
    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def parse(path: Path) -> Any:
    """The file's content. Python 2's byte strings come back as Latin-1 text."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    with path.open("rb") as stream:
        for opcode, value, _ in pickletools.genops(stream):
            name = opcode.name
            if name in _LITERALS:
                stack.append(value)
            elif name == "MARK":
                marks.append(len(stack))
            elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if value is None else int(value)] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET") and value is not None:
                stack.append(memo[int(value)])
            elif name not in _IGNORED:
                _compose(name, stack, marks)
    return stack.pop()


def _compose(name: str, stack: list[Any], marks: list[int]) -> None:
    if name in _CONSTANTS:
        stack.append(_CONSTANTS[name])
    elif name in ("EMPTY_LIST", "EMPTY_DICT"):
        stack.append([] if name == "EMPTY_LIST" else {})
    elif name in _OPERANDS or name in ("TUPLE", "APPENDS", "SETITEMS"):
        start = len(stack) - _OPERANDS[name] if name in _OPERANDS else marks.pop()
        items, stack[start:] = stack[start:], []
        if name.startswith("TUPLE"):
            stack.append(tuple(items))
        elif name.startswith("APPEND"):
            stack[-1].extend(items)
        else:
            stack[-1].update(zip(map(text, items[::2]), items[1::2], strict=True))
    elif name == "STACK_GLOBAL":
        stack[-2:] = [" ".join(stack[-2:])]
    elif name == "REDUCE":
        function, arguments = stack[-2:]
        # Protocol 2 has no bytes, so Python 3 stores them as a call on Latin-1 text.
        stack[-2:] = [arguments[0] if function == "_codecs encode" else _Call(function, arguments)]
    elif name == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    else:
        raise ValueError(f"the opcode {name} does not occur in a binary pickle of plain data")


def text(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def uint8_array(call: Any) -> np.ndarray:
    if isinstance(call, _Call) and call.name.endswith("multiarray _reconstruct"):
        _, shape, dtype, fortran, content = call.state
    elif isinstance(call, _Call) and call.name.endswith("numeric _frombuffer"):
        content, dtype, shape, order = call.arguments
        fortran = order == "F"
    else:
        raise ValueError("the images are not a NumPy array")
    if dtype.arguments[0] != "u1":
        raise ValueError(f"the images are of type {dtype.arguments[0]}, and not uint8")
    content = content.encode("latin-1") if isinstance(content, str) else content
    return np.frombuffer(content, np.uint8).reshape(shape, order="F" if fortran else "C")
