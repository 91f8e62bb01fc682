"""The A2A protocol: a client for remote agents, and a server for topologies."""
