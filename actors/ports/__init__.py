"""The protocols that stores, models, tools, remote agents and tracers implement."""
