"""Which functions are converted, and which of the others do something that a program cannot repeat."""

import array
import dis
import functools
import types
from typing import Any

import numpy as np
import torch

from torch_ext._state.snapshot import is_standard, module_name_of

# The parts of torch that call the user's code, or decide by values. The rest only dispatches ops.
_CONVERTED_IN_TORCH = (
    *("torch.nn.modules.", "torch.distributions.", "torch.optim.lr_scheduler", "torch.utils._contextlib"),
    *("torch.amp.autocast_mode", "torch.nn.utils.parametrize"),
)
UNTRACKED = (np.ndarray, bytearray, array.array)  # containers whose contents no snapshot has
_NUMERICAL = frozenset(("torch", "torch_ext", "numpy", "scipy", "mpmath", "sympy", "optree", "einops", "packaging"))
_EFFECTFUL = frozenset(
    [
        "random",
        "secrets",
        "uuid",
        "time",
        "os",
        "posix",
        "nt",
        "io",
        "pathlib",
        "shutil",
        "tempfile",
        "glob",
        "socket",
        "subprocess",
        "select",
        "signal",
        "queue",
        "threading",
        "thread",
        "multiprocessing",
        "asyncio",
        "concurrent",
        "csv",
        "sqlite3",
        "shelve",
        "gzip",
        "zipfile",
        "tarfile",
        "urllib",
        "http",
    ]
)
_EFFECTFUL_NAMES = frozenset(
    [
        "builtins.input",
        "builtins.breakpoint",
        "json.dump",
        "json.load",
        "pickle.dump",
        "pickle.load",
        "datetime.now",
        "datetime.today",
        "datetime.utcnow",
        "torch.save",
        "torch.load",
        "numpy.save",
        "numpy.savez",
        "numpy.savez_compressed",
        "numpy.savetxt",
        "numpy.load",
        "numpy.loadtxt",
        "numpy.genfromtxt",
        "numpy.fromfile",
        "numpy.tofile",
        "scipy.rvs",
    ]
)
_HARMLESS_NAMES = frozenset(
    [
        "fspath",
        "getenv",
        "get",
        "getpid",
        "cpu_count",
        "Path",
        "PurePath",
        "with_suffix",
        "with_name",
        "joinpath",
        "StringIO",
        "BytesIO",
        "get_ident",
        "current_thread",
        "Lock",
        "RLock",
        "allocate_lock",
        "acquire",
        "release",
        "local",
    ]
)


_LONG_CODE = 1 << 14  # bytes, or some 400 lines
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
# A variable is called after PUSH_NULL.
_NOT_STRAIGHT = frozenset(
    (
        *dis.hasjrel,
        *map(dis.opmap.get, ("PUSH_NULL", "MAKE_FUNCTION", "IS_OP", "CONTAINS_OP")),
        *(code for name, code in dis.opmap.items() if name.startswith("FORMAT_")),
    )
)


@functools.lru_cache(maxsize=4096)
def is_converted(module: str) -> bool:
    return module.startswith(_CONVERTED_IN_TORCH) or not (module.partition(".")[0] in _NUMERICAL or is_standard(module))


def module_of_code(function: types.FunctionType) -> str:
    """Returns the module that holds the code. `functools.wraps` changes what `__module__` says."""
    name = function.__globals__.get("__name__")
    return name if isinstance(name, str) else ""


def owner_of(function: Any) -> Any:
    """Returns the object of a method, or None."""
    is_method = isinstance(function, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType)
    return function.__self__ if is_method and not isinstance(function.__self__, types.ModuleType) else None


def module_of(function: Any) -> str:
    if isinstance(function, types.MethodType):
        return module_of(function.__func__)
    if isinstance(function, types.FunctionType):
        return module_of_code(function)
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return module_name_of(function.__objclass__)
    if hasattr(type(function), "cache_info"):
        return "functools"
    call: Any = type(function).__call__
    if not isinstance(function, type) and isinstance(call, types.FunctionType):
        return module_of_code(call)
    owner = owner_of(function)
    if owner is None or module_name_of(function):
        return module_name_of(function) or module_name_of(type(function))
    # A method that C code defines belongs to that base class, not to the user's subclass.
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    definers = (
        cls for cls in classes if not isinstance(vars(cls).get(function.__name__, module_of), types.FunctionType)
    )
    return module_name_of(next(definers, classes[0]))


def has_effect(function: Any) -> bool:
    """Returns whether a function that is not converted may change or read the world outside."""
    if isinstance(function, np.ufunc) or isinstance(owner_of(function), torch.Tensor):
        return False
    module, name = module_of(function), getattr(function, "__name__", "")
    package = module.partition(".")[0].lstrip("_")
    if f"{package}.{name}" in _EFFECTFUL_NAMES or module.startswith(("numpy.random", "torch.utils.tensorboard")):
        return True
    if package in _EFFECTFUL and is_standard(module):
        return name not in _HARMLESS_NAMES
    return not (package in _NUMERICAL or is_standard(module))


def makes_generator(function: Any) -> bool:
    """Returns whether it makes a random generator, whose draws are the same at each call if it is given a seed."""
    is_factory = isinstance(function, type) or function is np.random.default_rng
    return is_factory and module_of(function).startswith(("numpy.random", "random"))


@functools.cache
def _names_of_ops() -> frozenset[str]:
    return frozenset(
        (
            *dir(torch.Tensor),
            *dir(torch.nn.functional),
            *(name for name, x in vars(torch).items() if isinstance(x, types.BuiltinFunctionType)),
        )
    ) - {"item", "tolist", "grad", "apply_"}


def only_dispatches(function: types.FunctionType) -> bool:
    """Returns whether it is long, straight code that names nothing but torch's ops, and so is not worth converting."""
    code = function.__code__
    if len(code.co_code) < _LONG_CODE or code.co_exceptiontable or not _NOT_STRAIGHT.isdisjoint(code.co_code[::2]):
        return False
    loaded = (
        {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
        if _LOAD_GLOBAL in code.co_code[::2]
        else set()
    )
    values = map(function.__globals__.get, loaded)
    are_ops = _names_of_ops().issuperset(set(code.co_names) - loaded)
    return are_ops and all(x is torch or x is torch.nn.functional or isinstance(x, torch.Tensor) for x in values)
