"""Running a torch model on another engine or at a lower precision, once the driver has compared the answers.

``choice.py`` picks the engine, and ``tolerance.py`` does so for ``tolerance=``. The engines are ``onnx/``, which
serves ONNX Runtime and OpenVINO, and ``half_precision.py``. See docs/development.md for adding one.
"""
