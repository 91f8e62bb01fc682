"""AG-UI 1.0, the protocol between agents and the front ends that people use."""
