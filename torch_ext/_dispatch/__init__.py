"""The modes that route torch's calls to the op table."""
