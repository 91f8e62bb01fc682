"""What the command line shows and does, apart from parsing its arguments."""
