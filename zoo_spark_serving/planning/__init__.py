"""The driver's side: fixing the signature, trying the model, and making a plan."""
