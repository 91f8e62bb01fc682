"""The side of a cluster that runs in a Ray worker."""
