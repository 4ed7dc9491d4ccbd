"""Supervised processes: started by a keeper, timed from outside, and spoken to over a socket.

They know nothing of rows. docs/development.md says why multiprocessing and its kin do not fit.
"""
