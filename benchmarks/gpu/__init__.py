"""``make gpu-check``: answers and speed on a GPU, with no Spark, Java or network."""
