"""Generation from language models: the models in each runtime's form, the contenders, and their judge."""
