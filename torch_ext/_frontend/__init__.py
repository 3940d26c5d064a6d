"""The entry points. Whatever records is reached through this package, which fills the op table."""

from torch_ext._frontend.rules import ALL_RULES
from torch_ext._ops.table import install

install(ALL_RULES)
