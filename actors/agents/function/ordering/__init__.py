"""The order in which a function gets its results, live and on replay."""
