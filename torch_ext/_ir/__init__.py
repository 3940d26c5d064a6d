"""Arrays over graph nodes, with their dtypes, strides, layouts and the memory behind the leaves."""

from torch_ext._ir import complex_arithmetic as complex_arithmetic  # fills `array.ON_COMPLEX`
