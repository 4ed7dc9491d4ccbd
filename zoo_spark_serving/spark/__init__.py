"""Running a plan on Spark.

On the driver, ``transform.py`` and ``udfs.py`` turn a plan into a DataFrame or a UDF, and ``shipping.py`` sends the
model. On a worker, every way in leads to ``Task.score`` in ``task.py``.
"""
