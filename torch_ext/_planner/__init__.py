"""The Python side of the offset search: buffers, CSV files, pictures and the `plan` command."""
