"""Running a function in a supervised process, so that a crash or a hang in it does not take the caller down.

``Sandbox.call(function, *args, limit=...)`` in ``client.py`` is the one way in. It returns what the function
returns, raises what it raises, or raises ``ProcessEnded``. Nothing in this folder knows how rows are scored.

Three processes take part in a call:

* The *caller* is a Spark worker or the driver. It sends the call through a socket (``channel.py``).
* The *keeper* (``keeper.py``) is one process for each executor, which the first caller starts (``launch.py``).
  It forks the supervised processes, kills those that are overdue, and tells their callers how they ended.
* The *supervised process* (``server.py``) takes over the caller's environment (``surroundings.py``) and runs the
  function. It writes the stage and the deadline of the user's code to memory that the keeper reads
  (``stopwatch.py``). Only code inside ``core.stages.doing`` is timed.

A change must keep these rules:

* The keeper runs none of the user's code, starts no thread and touches no GPU. Otherwise forking it is unsafe.
* The user's classes are unpickled only in a supervised process. Exceptions and warnings come back as text.
* A process whose call is interrupted is closed, since its next message would belong to the old call.
* Only the same user can reach a socket, and no process outlives the executor, even after ``kill -9``.

The pools of multiprocessing, loky and Pebble do not fit. They belong to the process that made them, while Spark
ends its workers at will and a GPU's process must outlive them. They also time whole tasks, and not each call of
the model within one.
"""
