"""The command line: it translates arguments to library calls, and prints their messages."""
