"""What every other part uses: errors, names, tensors, and Arrow columns."""
