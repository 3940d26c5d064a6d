"""Arrays over graph nodes, with their dtypes, strides, layouts and the memory behind the leaves."""
