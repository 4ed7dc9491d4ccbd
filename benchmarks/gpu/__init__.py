"""``make gpu-check``: answers and speed on a GPU, with no network. Only the last timing needs Spark."""
