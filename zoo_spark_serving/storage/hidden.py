"""Spark's rule for the names that it skips when it reads a folder."""


def is_hidden(name: str) -> bool:
    """Whether Spark skips a file or folder of this name.

    A name such as ``_day=1`` is read, since it may be a partition. ``._COPYING_`` ends the name of a file that
    ``hadoop fs`` is still uploading.
    """
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("._COPYING_")
