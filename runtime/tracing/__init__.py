"""OpenTelemetry spans. Importing this package does not import OpenTelemetry."""
