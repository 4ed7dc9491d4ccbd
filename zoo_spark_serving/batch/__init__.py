"""A whole job, from rows to a published output and a report: ``Scorer.run`` and the ``score`` command."""
