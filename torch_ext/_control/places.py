"""Finds the Python variables, attributes and containers that some code can reach."""

import argparse
import collections
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN_TYPES = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device))
# A container this long is data, and copying it at every call would cost more than the loop.
_MAX_ITEMS = 10_000
# A library's objects lead everywhere, so they are followed for this many steps from the user's.
_MAX_LIBRARY_STEPS = 2
_HOLDERS_OF_USER_STATE = (types.SimpleNamespace, argparse.Namespace, torch.optim.lr_scheduler.LRScheduler)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MISSING: Any = object()


class Place:
    """Named values that code can rebind. This class is for the items of a dict."""

    def __init__(
        self,
        holder: Any,
        label: str,
        keys: Iterable[Any] | None = None,
        *,
        is_named: bool = False,
        is_variable: bool = False,
    ) -> None:
        self.holder = holder
        self.label = label  # a format for the key, as in "self.{}"
        self.keys = None if keys is None else tuple(keys)
        self.is_named = is_named or is_variable  # attributes and settings, rather than items
        self.is_variable = is_variable

    @property
    def _kind(self) -> Any:
        """Returns the base class whose methods to use, as a subclass of dict may give its own any meaning."""
        return collections.OrderedDict if isinstance(self.holder, collections.OrderedDict) else dict

    def get(self, key: Any) -> Any:
        return dict.get(self.holder, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self._kind.__delitem__(self.holder, key)
        else:
            self._kind.__setitem__(self.holder, key, value)

    def contents(self) -> dict[Any, Any]:
        if self.keys is None:
            return dict(self.holder if type(self.holder) is dict else dict.items(self.holder))
        return {key: value for key in self.keys if (value := self.get(key)) is not MISSING}

    def restore(self, contents: dict[Any, Any]) -> None:
        now = self.contents()
        for key in [*contents, *(now.keys() - contents.keys())]:
            if now.get(key, MISSING) is not contents.get(key, MISSING):
                self.put(key, contents.get(key, MISSING))

    def name_of(self, key: Any) -> str:
        prefix, _, suffix = self.label.rpartition("{}")
        return f"{prefix}{key!r}{suffix}" if suffix else f"{prefix}{key}"


class _Items(Place):
    """Of a list, a tuple or a deque."""

    def get(self, key: int) -> Any:
        return self.holder[key] if key < len(self.holder) else MISSING

    def contents(self) -> dict[Any, Any]:
        return dict(enumerate(self.holder))

    def restore(self, contents: dict[Any, Any]) -> None:
        self.holder.clear()
        self.holder.extend(contents.values())


class _Attributes(Place):
    """Of a class, or in an object's __slots__."""

    def get(self, key: str) -> Any:
        if isinstance(self.holder, type):
            return vars(self.holder).get(key, MISSING)
        try:
            return object.__getattribute__(self.holder, key)
        except AttributeError:
            return MISSING

    def put(self, key: str, value: Any) -> None:
        delattr(self.holder, key) if value is MISSING else setattr(self.holder, key, value)


class _Closure(Place):
    def get(self, key: str) -> Any:
        try:
            return self.holder[key].cell_contents
        except ValueError:
            return MISSING

    def put(self, key: str, value: Any) -> None:
        if value is MISSING:
            del self.holder[key].cell_contents
        else:
            self.holder[key].cell_contents = value


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=4096)
def _is_installed(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return package == "torch_ext" or package in sys.stdlib_module_names or file.startswith(_LIBRARY_FOLDERS)


class Reach:
    """Every place that is reachable from some functions and objects, with what it holds now."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.places: list[tuple[Place, dict[Any, Any]]] = []
        self.modules: list[torch.nn.Module] = []
        self._held_by: dict[int, list[tuple[int, Place | None, Any, Any]]] = collections.defaultdict(list)
        self._pending = collections.deque((name, value, 0) for name, value in roots)
        # A package that calls us is the user's code, even though it is installed.
        self._own_packages = {
            (getattr(value, "__module__", None) or "").partition(".")[0] for _, value, _ in self._pending
        }
        self._own_packages -= {"torch", "torch_ext", *sys.stdlib_module_names}
        seen = {}
        while self._pending:
            name, value, library_steps = self._pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(name, value, library_steps)

    def bindings_toward(self, targets: Iterable[object]) -> list[tuple[Callable[[Any], Any], Any, Any]]:
        """Returns (get, key, value) for each binding on the way to the targets."""
        bindings: list[tuple[Callable[[Any], Any], Any, Any]] = []
        pending = [id(target) for target in targets]
        seen = set(pending)
        while pending:
            for owner, place, key, value in self._held_by.get(pending.pop(), ()):
                if place is not None and not isinstance(place.holder, tuple):
                    bindings.append((place.get, key, value))
                if owner not in seen:
                    seen.add(owner)
                    pending.append(owner)
        return bindings

    def _is_users(self, module_name: str | None) -> bool:
        return not module_name or module_name.partition(".")[0] in self._own_packages or not _is_installed(module_name)

    def _follow(
        self, owner: Any, name: str, value: Any, steps: int, place: Place | None = None, key: Any = None
    ) -> None:
        self._held_by[id(value)].append((id(owner), place, key, value))
        self._pending.append((name, value, steps))

    def _add(self, owner: Any, place: Place, steps: int, skipped: Iterable[str] = ()) -> None:
        contents = place.contents()
        if not isinstance(place.holder, tuple):
            self.places.append((place, contents))
        for key, value in contents.items():
            if type(value) not in _PLAIN_TYPES and key not in skipped:
                self._follow(owner, place.name_of(key), value, steps, place, key)

    def _visit(self, name: str, value: Any, steps: int) -> None:
        # Such as a composite's definition, whose body is recorded once whatever calls it.
        if type(value).__module__.startswith("torch_ext."):
            return
        if isinstance(value, torch.Tensor):
            if any(not key.startswith("_") for key in vars(value)):
                self._add(value, Place(vars(value), name + ".{}", is_variable=True), steps)
            return
        if isinstance(value, dict | list | tuple | collections.deque) and len(value) <= _MAX_ITEMS:
            self._add(value, (Place if isinstance(value, dict) else _Items)(value, name + "[{}]"), steps)
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._follow(value, "self", value.__self__, steps)
            self._follow(value, name, value.__func__, steps)
        elif isinstance(value, functools.partial):
            self._follow(value, name, (value.func, value.args, value.keywords), steps)
        elif isinstance(value, staticmethod | classmethod | property):
            self._follow(value, name, value.fget if isinstance(value, property) else value.__func__, steps)
        elif isinstance(value, type):
            self._visit_class(value)
        elif not isinstance(value, types.ModuleType):
            self._visit_object(name, value, steps)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        is_users = self._is_users(function.__globals__.get("__name__"))
        if function.__closure__:
            cells = dict(zip(code.co_freevars, function.__closure__, strict=True))
            self._add(function, _Closure(cells, "{}", cells, is_variable=is_users), 0)
        if not is_users:
            return
        self._follow(function, "a default argument", (function.__defaults__, function.__kwdefaults__), 0)
        self._add(function, Place(vars(function), function.__name__ + ".{}", is_variable=True), 0)
        names = _names_in(code)
        self._add(function, Place(function.__globals__, "{}", names, is_variable=True), 0)
        for name in names:
            module = function.__globals__.get(name)
            if isinstance(module, types.ModuleType) and self._is_users(module.__name__):
                self._add(function, Place(vars(module), name + ".{}", names, is_variable=True), 0)

    def _visit_class(self, cls: type) -> None:
        if self._is_users(cls.__module__):
            names = [name for name in vars(cls) if not name.startswith("__") or callable(vars(cls)[name])]
            self._add(cls, _Attributes(cls, cls.__name__ + ".{}", names, is_variable=True), 0)
            self._follow(cls, cls.__name__, cls.__bases__, 0)

    def _visit_object(self, name: str, value: Any, steps: int) -> None:
        cls = type(value)
        is_module, is_optimizer = isinstance(value, torch.nn.Module), isinstance(value, torch.optim.Optimizer)
        is_users = self._is_users(cls.__module__) or isinstance(value, _HOLDERS_OF_USER_STATE)
        package = cls.__module__.partition(".")[0]
        if is_users or is_module or is_optimizer:
            steps = 0
        elif steps >= _MAX_LIBRARY_STEPS or package in sys.stdlib_module_names:
            return
        else:
            steps += 1
        self._follow(value, cls.__name__, cls, steps)
        attributes = getattr(value, "__dict__", None)
        skipped: list[str] = []
        if is_module:
            self.modules.append(value)
            skipped = [
                key for key, item in vars(value).items() if key in _MODULE_TABLES or ("hook" in key and not item)
            ]
            for table in _MODULE_TABLES:
                if isinstance(vars(value).get(table), dict):
                    self._add(value, Place(vars(value)[table], name + ".{}", is_named=True), steps)
        if is_optimizer:
            for k, group in enumerate(value.param_groups):
                self._add(value, Place(group, f"{name}.param_groups[{k}][{{}}]", is_named=True), steps)
        if isinstance(attributes, dict):
            self._add(
                value,
                Place(attributes, name + ".{}", is_named=is_module, is_variable=is_users and not is_module),
                steps,
                skipped,
            )
        slots = [
            key
            for base in cls.__mro__[:-1]
            if is_users
            for key, item in vars(base).items()
            if isinstance(item, types.MemberDescriptorType)
        ]
        if slots:
            self._add(value, _Attributes(value, name + ".{}", slots, is_variable=True), steps)
