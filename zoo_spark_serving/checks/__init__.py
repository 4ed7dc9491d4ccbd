"""Checking a model by comparing its answers: one comparer, one maker of probe inputs, and the checks built on them."""
