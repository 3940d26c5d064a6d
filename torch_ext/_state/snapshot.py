"""Finds every place that some functions and objects can reach, and notes what each holds."""

import argparse
import collections
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from torch_ext._state.places import ClassAttributes, GradientFlag, Items, Place, Slots, Variable, slots_of

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
PLAIN_TYPES = frozenset(
    (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size)
)
# The standard library's other objects, such as loggers and threads, lead everywhere.
_STANDARD_HOLDERS = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
    collections.ChainMap,
)
Changes = dict[Place, Any]  # the contents of each place that has changed


class Holder:
    """One of our own objects that holds the user's."""

    __slots__ = ()

    def held(self) -> Iterable[Any]:
        raise NotImplementedError


class Compiled(Holder):
    """A compiled function, which recorded code sees through."""

    __slots__ = ("function",)
    function: Any

    def held(self) -> Iterable[Any]:
        return [self.function]


class Node(NamedTuple):
    value: Any
    places: list[Place]
    children: list[Any]  # those that it always has
    name: str  # by which it was first reached


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Returns the globals and attributes that the code mentions, and the strings that might name more."""
    inner = (names_in(x) if isinstance(x, types.CodeType) else {x} if type(x) is str else () for x in code.co_consts)
    return frozenset(code.co_names).union(*inner)


def module_name_of(value: Any) -> str:
    # For a class that Cython has made, it is a descriptor.
    name = getattr(value, "__module__", None)
    return name if isinstance(name, str) else ""


@functools.lru_cache(maxsize=4096)
def is_standard(module_name: str) -> bool:
    """Returns whether the module is the standard library's, and not one of the user's with such a name."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return module_name.partition(".")[0] in sys.stdlib_module_names and (not file or file.startswith(_LIBRARY_FOLDERS))


@functools.lru_cache(maxsize=4096)
def is_installed(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    if module_name.partition(".")[0] in ("torch", "torch_ext") or is_standard(module_name):
        return True
    # Packages also come from the user's site, the system's, and other environments on PYTHONPATH.
    return file.startswith(_LIBRARY_FOLDERS) or not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


class Snapshot:
    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.roots = list(roots)
        self.nodes: dict[int, Node] = {}  # by the id of each object
        self.contents: dict[Place, Any] = {}
        self._by_holder: dict[int, Place] = {}
        self._pending = collections.deque((name, value, False) for name, value in self.roots)
        # A package that calls us is the user's code, even though it is installed.
        modules = [
            x.__globals__.get("__name__") if isinstance(x, types.FunctionType) else module_name_of(x)
            for _, x in self.roots
        ]
        self._own_packages = {(name or "").partition(".")[0] for name in modules} - {
            "torch",
            "torch_ext",
            *sys.stdlib_module_names,
        }
        while self._pending:
            name, value, is_library = self._pending.popleft()
            if type(value) not in PLAIN_TYPES and id(value) not in self.nodes:
                self._node = self.nodes[id(value)] = Node(value, [], [], name)
                self._visit(name, value, is_library)

    def __contains__(self, value: Any) -> bool:
        return id(value) in self.nodes

    def values(self) -> list[Any]:
        """Returns each object that it has reached."""
        return [node.value for node in self.nodes.values()]

    def changes(self) -> Changes:
        found = {}
        for place, before in self.contents.items():
            if place.changed_keys(before, after := place.contents()):
                found[place] = after
        return found

    def take_changes(self) -> Changes:
        """Returns the changes, and undoes them."""
        changes = self.changes()
        self.undo(changes)
        return changes

    def undo(self, changes: Iterable[Place]) -> None:
        for place in changes:
            place.fill(self.contents[place])

    def is_users(self, module_name: str | None) -> bool:
        return not module_name or module_name.partition(".")[0] in self._own_packages or not is_installed(module_name)

    def _follow(self, name: str, *values: Any, is_library: bool = False) -> None:
        self._node.children.extend(values)
        self._pending += [(name, value, is_library) for value in values]

    def _add(self, place: Place, *, is_named: bool = False, is_library: bool = False) -> None:
        known = self._by_holder.setdefault(id(place.holder), place)
        contents = place.contents()
        if known is place:
            place.is_named, place.is_library = is_named, is_library
            self.contents[place] = contents
        elif known.keys is not None and place.keys is not None:  # a module's globals, for another function
            known.keys |= place.keys
            self.contents[known] |= contents
        self._node.places.append(known)
        values = contents if place.is_sequence else contents.values()
        if not PLAIN_TYPES.issuperset(map(type, values)):
            pairs = enumerate(contents) if place.is_sequence else contents.items()
            for key, value in pairs:
                if type(value) not in PLAIN_TYPES and id(value) not in self.nodes:
                    self._pending.append((place.name_of(key if type(key) in PLAIN_TYPES else "..."), value, is_library))

    def _visit(self, name: str, value: Any, is_library: bool) -> None:
        cls = type(value)
        if issubclass(cls, Holder):
            self._follow(name, *value.held())
        elif module_name_of(cls).startswith(("torch_ext", "torch._", "torch.library", "torch.fx")):
            return
        elif issubclass(cls, torch.Tensor):
            if cls is torch.nn.Parameter or (cls is torch.Tensor and value.is_leaf and value.is_floating_point()):
                self._add(GradientFlag(value, name + ".{}", ["requires_grad"]))
            if any(not key.startswith("_") for key in vars(value)):
                self._add(Place(vars(value), name + ".{}"), is_named=True)
        elif cls is types.FunctionType:
            self._visit_function(value)
        elif cls is types.CellType:
            self._add(Variable(value, "{}", [name]))
        elif cls is types.MethodType:
            self._follow("self", value.__self__, value.__func__)
        elif cls is types.BuiltinMethodType:
            self._follow(name, value.__self__)
        elif cls is functools.partial:
            self._follow(name, value.func, value.args, value.keywords)
        elif cls in (staticmethod, classmethod, property):
            self._follow(name, *((value.fget, value.fset) if cls is property else (value.__func__,)))
        elif issubclass(cls, type):
            if self.is_users(module_name_of(value)):
                self._add(ClassAttributes(value, value.__name__ + ".{}", ()), is_named=True)
                self._follow(value.__name__, *value.__bases__)
        elif not issubclass(cls, types.ModuleType):
            self._visit_object(name, value, is_library)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, module = function.__code__, function.__globals__.get("__name__") or ""
        if module.startswith("torch_ext."):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, cell)
        if not self.is_users(module):
            return
        self._follow("a default argument", function.__defaults__, function.__kwdefaults__)
        self._add(Place(vars(function), function.__name__ + ".{}"), is_named=True)
        names = names_in(code)
        self._add(Place(function.__globals__, "{}", names), is_named=True)
        modules = [
            *map(function.__globals__.get, names),
            *map(sys.modules.get, names),  # as it may import them itself
            *(Variable(cell, "").get("") for cell in function.__closure__ or ()),
        ]
        for found in modules:
            if isinstance(found, types.ModuleType) and self.is_users(found.__name__):
                self._add(Place(vars(found), found.__name__ + ".{}", names), is_named=True)
                modules += [
                    x
                    for x in map(vars(found).get, names)
                    if type(x) is types.ModuleType and not any(x is y for y in modules)
                ]

    def _visit_object(self, name: str, value: Any, is_library: bool) -> None:
        cls, module = type(value), module_name_of(type(value))
        if issubclass(cls, dict):
            self._add(Place(value, name + "[{}]"), is_library=is_library)
        elif issubclass(cls, list | collections.deque | set):
            self._add(Items(value, name + "[{}]"), is_library=is_library)
        elif issubclass(cls, tuple) and not PLAIN_TYPES.issuperset(map(type, value)):
            self._node.children.extend(value)
            self._pending += [(f"{name}[{k}]", item, is_library) for k, item in enumerate(value)]
        if is_standard(module) and not issubclass(cls, _STANDARD_HOLDERS):
            return
        is_library = not (self.is_users(module) or issubclass(cls, _STANDARD_HOLDERS))
        self._follow(cls.__name__, cls)
        if cls.__dictoffset__:
            self._add(
                Place(object.__getattribute__(value, "__dict__"), name + ".{}"), is_named=True, is_library=is_library
            )
        if slots_of(cls):
            self._add(Slots(value, name + ".{}"), is_named=True, is_library=is_library)
