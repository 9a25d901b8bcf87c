"""The tables and the chart of the results."""
