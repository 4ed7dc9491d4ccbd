"""Running a torch model on another engine or at a lower precision, once the driver has compared the answers.

``choice.py`` picks the engine, and ``tolerance.py`` does so for ``tolerance=``. The engines are ``onnx/``, which
serves ONNX Runtime and OpenVINO, and ``half_precision.py``. On a GPU a tolerance chooses among the ways in
``cuda.py``, which ``on_worker.py`` judges there. See docs/development.md for adding one.
"""
