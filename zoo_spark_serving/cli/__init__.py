"""The ``zoo-spark-serving`` command. ``main.py`` is its entry point, and each subcommand has a file or a folder."""
