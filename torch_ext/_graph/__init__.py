"""The graph IR as Python sees it: values, their dtypes and views, and the memory behind the leaves."""
