"""Opening, saving and pickling models. Each becomes a recipe, which a worker loads into a predict function."""
