"""Encoders and decoders for the providers' wire protocols. They open no socket."""
