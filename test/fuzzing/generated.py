"""Makes a function of a fuzzer's text."""

import linecache


def program_in(source, file, names):
    """Runs the source in `names` and returns its `program`. Python can then find the text, which conversion needs."""
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    return names["program"]
