"""The models that are measured, with their inputs and the results to expect."""
