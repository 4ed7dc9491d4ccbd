"""Batch jobs, as ``Scorer.run`` and the ``score`` command run them. Start reading at ``run.py``."""
