"""``tolerance=``: the fastest engine and precision that stays within it on the user's own rows."""
