"""`tellask serve`. Every module but `command` needs the extra `server`."""
